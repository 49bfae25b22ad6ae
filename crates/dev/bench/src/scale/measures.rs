//! The names of the rows that `scale` and `growth` share. `results.json` stores these names, and the growth
//! summary finds its rows by them, so a renamed row would be missing from the results of an earlier run.

pub const START_API_AND_DNS: &str = "Process start until `kubernetes` and DNS answer";
pub const START: &str = "Process start until Services answer";
pub const START_CPU: &str = "CPU until then";
pub const CHANGE: &str = "Slice write begun until traffic moves, median";
pub const STEADY_MEMORY: &str = "Resident memory, steady";
pub const PEAK_MEMORY: &str = "Resident memory, peak";
pub const KERNEL_MEMORY: &str = "Kernel memory";
pub const CONNECT: &str = "TCP connect through a Service, median";
pub const LONGEST_TRANSACTION: &str = "Longest kernel transaction";
pub const RESTART: &str = "Restart with the rules in place, until ready";
pub const ELEMENT_REPAIR: &str = "One element deleted, until its Service answers";
pub const AFTER_WRITE: &str = "The write's answer until traffic moves, median";
pub const IDLE_CPU: &str = "CPU for each idle second";
pub const RECOVERY_MEMORY: &str = "Resident memory in the restart and repairs, peak";
