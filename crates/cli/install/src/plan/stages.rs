//! Decides whether `--node-selector` and `--toleration` name a stage, or the nodes that the DaemonSet is for.

use terminal::counted;

use super::state::Plan;
use crate::error::{Error, Result};
use crate::nodes::Node;
use crate::record::Stage;

impl Plan {
    /// Sets the record's stage, and takes the flags that name it out of `choices`. Returns whether `--all-nodes` has
    /// ended a stage.
    ///
    /// A stage goes in the record. In the DaemonSet, it would leave a node without a daemon as soon as that node's
    /// labels changed.
    pub(super) fn choose_stage(
        &mut self,
        choices: &mut manifests::Args,
        all_nodes: bool,
        is_handover: bool,
    ) -> bool {
        if all_nodes {
            // A killed run may have cleared the stage already.
            let was_staged = self.record.staged.is_some()
                || self.record.fallback.as_ref().is_some_and(|it| it.stage().is_some());
            return self.record.stage.take().or(self.record.upgrade_stage.take()).is_some() || was_staged;
        } else if choices.node_selector.is_empty() && choices.tolerations.is_empty() {
            return false;
        }
        let tolerations = choices.tolerations.iter().map(|it| (**it).clone()).collect();
        let stage = Stage::new(choices.node_selector.iter().cloned().collect(), tolerations);
        let is_left_out = |node: &Node| node.nodegate_pod.is_some() && !stage.includes(&node.info);
        if is_handover && self.predecessor().is_some() {
            self.record.stage = Some(stage);
        } else if !is_handover && (self.record.upgrade_stage.is_some() || self.nodes.iter().any(is_left_out))
        {
            self.record.upgrade_stage = Some(stage);
        } else {
            return false;
        }
        (choices.node_selector, choices.tolerations) = Default::default();
        false
    }

    pub(super) fn describe_upgrade_stage(&mut self) -> Result<()> {
        let Some(stage) = &self.record.upgrade_stage else { return Ok(()) };
        let others = self.nodes.iter().filter(|node| !stage.includes(&node.info)).count();
        if others == self.nodes.len() {
            return Err(Error::stopped(
                "no node has the labels of --node-selector; correct them, or pass --all-nodes",
            ));
        }
        self.notes.push(format!(
            "This is a stage: it leaves the pods of {} as they are, though a pod that is made anew gets the new \
             version. Run install with a wider --node-selector for the next, and with --all-nodes for the last. \
             `nodegate rollback` undoes them all.",
            counted(others, "node")
        ));
        Ok(())
    }
}
