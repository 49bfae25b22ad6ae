//! What the install record tells other commands.

use model::{Component, Source};

use crate::error::Error;
use crate::record::Goal;
use crate::record_store::RecordStore;

/// A change that has not reached every node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Progress {
    /// `install` or `rollback` is running, or has stopped before its end.
    UnfinishedInstall,
    /// The same, for `uninstall`.
    UnfinishedUninstall,
    /// A first install has reached the end of a stage, and the old daemon serves the other nodes.
    StagedInstall,
    /// An upgrade has reached the end of a stage.
    StagedUpgrade,
}

impl Progress {
    /// `None` if there is no record, or its last run has finished.
    pub fn read(source: &Source, component: Component) -> Result<Option<Self>, Error> {
        Ok(RecordStore::load(source, component)?.1.and_then(|record| match &record.goal {
            Some(Goal::Predecessor) => Some(Self::UnfinishedUninstall),
            _ if record.is_unfinished() => Some(Self::UnfinishedInstall),
            _ if record.upgrade_stage.is_some() => Some(Self::StagedUpgrade),
            _ => record.stage.map(|_| Self::StagedInstall),
        }))
    }

    /// Whether the operator asked for it to stop here.
    pub fn is_staged(self) -> bool {
        matches!(self, Self::StagedInstall | Self::StagedUpgrade)
    }

    /// A sentence on what has happened, and then the subcommands that go on and that go back.
    pub fn describe(self) -> [&'static str; 3] {
        match self {
            Self::UnfinishedInstall => {
                ["An install is under way, or has stopped half-way.", "install", "rollback"]
            }
            Self::UnfinishedUninstall => {
                ["An uninstall is under way, or has stopped half-way.", "uninstall", "rollback"]
            }
            Self::StagedInstall => {
                ["A staged install has moved only some nodes.", "install --all-nodes", "uninstall"]
            }
            Self::StagedUpgrade => {
                ["A staged upgrade has reached only some nodes.", "install --all-nodes", "rollback"]
            }
        }
    }
}
