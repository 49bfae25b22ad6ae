//! Reads kubeconfig files as client-go does.
