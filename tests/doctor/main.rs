//! `nodegate doctor`, and the survey of a machine that it builds on. Cases share API servers, one after another.
#![allow(clippy::unwrap_used)]

mod clinic;
mod config;
mod coverage;
mod files;
mod harmless;
mod health;
mod identity;
mod machine;
mod rivals;
mod roles;
mod servers;
mod survey;

use clinic::Clinic;

const NODEGATE: &str = env!("CARGO_BIN_EXE_nodegate");

fn run_cases(api_servers: usize, cases: &[fn(&Clinic)]) {
    testbed::sealed(|| {
        let clinic = Clinic::start(api_servers);
        for case in cases {
            case(&clinic);
            clinic.tidy();
        }
    });
}

#[test]
fn identities_and_rights_are_judged_and_mended() {
    run_cases(
        1,
        &[
            identity::the_stock_proxy_earns_one_note_and_nothing_is_written,
            identity::the_kubelets_kubeconfig_is_traded_for_an_account,
            identity::an_administrators_certificate_is_found_in_a_secret,
            identity::default_and_shared_accounts_are_left,
            identity::rights_are_brought_to_what_is_needed,
            identity::what_rbac_hides_is_not_checked,
        ],
    );
}

#[test]
fn settings_and_roles_are_judged_and_mended() {
    run_cases(
        1,
        &[
            config::flags_and_files_that_mislead_are_named,
            roles::the_nodes_role_is_no_default,
            roles::restrictions_are_turned_on_and_anchored,
            roles::our_default_manifest_restricts_and_says_whom_it_refuses,
            roles::nodes_that_are_open_after_a_reboot_are_named,
            roles::annotations_that_cannot_work_are_named,
            rivals::our_own_manifests_have_no_findings_once_kube_proxy_is_gone,
        ],
    );
}

#[test]
fn servers_and_running_daemons_are_judged() {
    run_cases(
        2,
        &[
            servers::a_pinned_proxy_is_told_from_one_that_fails_over,
            servers::a_proxy_behind_its_own_service_is_repointed,
            health::a_daemon_is_asked_how_it_is,
        ],
    );
}

#[test]
fn coverage_is_the_controllers() {
    run_cases(1, &[coverage::missed_nodes_are_named_and_reached, coverage::generated_placements_agree]);
}

#[test]
fn a_machine_is_surveyed_and_judged() {
    run_cases(
        1,
        &[
            survey::a_clean_machine_stays_clean,
            survey::leftovers_are_found_and_what_is_hidden_is_unknown,
            survey::the_fate_of_forwarded_traffic_is_that_of_real_packets,
            machine::each_fault_is_found_and_mended,
            machine::a_running_proxys_mode_decides_what_a_firewall_means,
        ],
    );
}
