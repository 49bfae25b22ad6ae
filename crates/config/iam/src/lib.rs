//! kube2iam's flags, and the rules for which roles a namespace allows.
