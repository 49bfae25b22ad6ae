//! Certificates and keys: nodegate must accept and refuse the same ones as Go.

use std::net::TcpListener;
use std::process::Command;
use std::sync::Arc;
use std::{fs, thread};

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{ServerConfig, ServerConnection, SupportedProtocolVersion};
use serde_json::json;
use testbed::{Cluster, Family, Host, KeyPair, Object, Proxy, kubeconfig, scratch_file, sealed};

use crate::harness::{
    NODEGATE, USER, first_server, set_certificate, set_kubeconfig, wait_until_authenticated_as,
};
use crate::openssl::{CA, CertificateBuilder, FUTURE, P256, P384, P521, PAST, chained};
use crate::peers::{Peers, front_proxy, pod_token};

const TLS_1_2: &str = "ssl-max-ver TLSv1.2";
const FOR_CLIENTS: &str = "extendedKeyUsage=clientAuth";

fn serving(host: &Host) -> CertificateBuilder<'_> {
    CertificateBuilder::new(host, "front").with(&format!("subjectAltName=IP:{}", host.ip(Family::V4)))
}

fn url(host: &Host) -> String {
    format!("https://{}", host.ip(Family::V4))
}

/// Points a proxy at the front proxy on `host`, with `trusted` as its `certificate-authority`.
fn trusting(host: &Host, trusted: &str) -> impl Fn(&mut Proxy) {
    move |proxy| {
        proxy.config_map().write("ca.crt", trusted);
        set_kubeconfig(proxy, json!({"server": url(host), "certificate-authority": "ca.crt"}), pod_token());
    }
}

#[test]
fn serving_certificates_that_go_accepts_are_accepted() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut peers, host) = (Peers::new(&cluster), cluster.add_host("front"));
        let (authority, server) = (CertificateBuilder::new(&host, "root").with(CA), serving(&host));
        let root = authority.self_signed();
        let [p521, rsa, edwards] = [P521, "rsa:2048", "ed25519"].map(|key| authority.key(key).self_signed());
        let intermediate = CertificateBuilder::new(&host, "intermediate").key(P384).with(CA).signed_by(&root);
        let old_root = CertificateBuilder::new(&host, "root").self_signed();
        let (pinned, flagged) = (server.signed_by(&root), server.with(CA).signed_by(&root));
        let (alone, flagged_alone) = (server.self_signed(), server.with(CA).self_signed());
        let large = server.key(P521).signing("-md sha512").signed_by(&p521);
        let pss = server.signing("-sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest");
        let broken_block = "-----BEGIN CERTIFICATE-----\nMIIB\n";
        let damaged =
            format!("# notes\n{broken_block}{}{}{broken_block}", p521.certificate, root.certificate);
        let damaged = KeyPair { certificate: damaged, key: String::new() };

        for (case, trusted, presented, options) in [
            ("P-521", &p521, &large, ""),
            ("P-521 under TLS 1.2", &p521, &large, TLS_1_2),
            ("key exchange on P-521", &root, &pinned, "curves secp521r1"),
            ("P-256 with SHA-512", &root, &server.signing("-md sha512").signed_by(&root), ""),
            ("RSA-PSS", &rsa, &pss.key("rsa:2048").signed_by(&rsa), TLS_1_2),
            ("Ed25519", &edwards, &server.key("ed25519").signed_by(&edwards), ""),
            ("pinned", &pinned, &pinned, ""),
            ("pinned and self-signed", &alone, &alone, ""),
            ("pinned with CA:TRUE", &flagged_alone, &flagged_alone, ""),
            ("CA:TRUE", &root, &flagged, ""),
            (
                "CA:TRUE, not critical, by an intermediate",
                &root,
                &chained(
                    server.with("basicConstraints=CA:TRUE,pathlen:0").signed_by(&intermediate),
                    &intermediate,
                ),
                "",
            ),
            ("an intermediate as the authority", &intermediate, &server.signed_by(&intermediate), ""),
            ("any usage", &root, &server.with("extendedKeyUsage=anyExtendedKeyUsage").signed_by(&root), ""),
            ("an X.509 v1 authority", &old_root, &server.signed_by(&old_root), ""),
            ("a bundle with broken blocks", &damaged, &pinned, ""),
        ] {
            let _front = front_proxy(&cluster, &host, presented, &format!("alpn h2 {options}"), "");
            peers.serve(case, trusting(&host, &trusted.certificate));
        }

        let _front = front_proxy(&cluster, &host, &old_root, TLS_1_2, "");
        peers.serve("X.509 v1, unverified", |proxy| {
            set_kubeconfig(
                proxy,
                json!({"server": url(&host), "insecure-skip-tls-verify": true}),
                pod_token(),
            );
        });
    });
}

#[test]
fn serving_certificates_that_go_refuses_are_refused_in_plain_words() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (peers, host) = (Peers::new(&cluster), cluster.add_host("front"));
        let (authority, server) = (CertificateBuilder::new(&host, "root").with(CA), serving(&host));
        let (root, same_name) = (authority.self_signed(), authority.self_signed());
        let other_name = CertificateBuilder::new(&host, "front").with("subjectAltName=DNS:other.example");
        let refuse = |case: &str, trusted: &KeyPair, presented: &KeyPair, reasons| {
            let log =
                "log-format \"request from %ci\"\noption logasap\noption dontlognull\nerror-log-format -";
            let front = front_proxy(&cluster, &host, presented, "alpn h2", log);
            let [_, mut nodegate] = peers.refuse(case, reasons, trusting(&host, &trusted.certificate));
            let line = nodegate.daemon().lines_with(reasons[1]).remove(0);
            assert!(!line.contains(['[', '{']), "{line}");
            assert_eq!(
                front.lines_with(&format!("request from {}", nodegate.node().ip(Family::V4))),
                [""; 0]
            );
        };

        let untrusted = ["unknown authority", "not from an authority that we trust"];
        let expired = ["has expired", "expired at 2021-01-01T00:00:00Z"];
        let misused = ["incompatible key usage", "is not meant for servers"];
        // Pinning a certificate, and ignoring its CA flag, must skip no other check.
        for (flag, extension) in [("CA:FALSE", "basicConstraints=CA:FALSE"), ("CA:TRUE", CA)] {
            for (fault, builder, reasons) in [
                ("another name", other_name.clone(), ["IP SANs", "other.example"]),
                ("expired", server.signing(PAST), expired),
                ("for clients", server.with(FOR_CLIENTS), misused),
            ] {
                let presented = builder.with(extension).signed_by(&root);
                refuse(&format!("{flag}, {fault}"), &root, &presented, reasons);
                refuse(&format!("{flag}, {fault}, pinned"), &presented, &presented, reasons);
            }
            let server = server.with(extension);
            refuse(&format!("{flag}, another authority"), &root, &server.signed_by(&same_name), untrusted);
            refuse(&format!("{flag}, another pin"), &server.self_signed(), &server.self_signed(), untrusted);
        }

        let early = server.signing(FUTURE).signed_by(&root);
        refuse("not yet valid", &root, &early, ["not yet valid", "not valid before 2090-01-01"]);
        let no_authority =
            CertificateBuilder::new(&host, "leaf").with("basicConstraints=CA:FALSE").signed_by(&root);
        let (signed, not_a_ca) = (server.signed_by(&no_authority), ["unknown authority", "without CA:TRUE"]);
        refuse("signed by a pinned certificate", &no_authority, &signed, not_a_ca);
        refuse("signed by a server's certificate", &root, &chained(signed, &no_authority), not_a_ca);
        let elsewhere = "nameConstraints=critical,permitted;IP:198.51.100.0/255.255.255.0";
        for (case, builder, reasons) in [
            ("an expired authority", authority.signing(PAST), expired),
            ("an authority for clients", authority.with(FOR_CLIENTS), misused),
            (
                "name constraints",
                authority.with(elsewhere),
                ["not permitted", "outside the name constraints"],
            ),
        ] {
            let root = builder.self_signed();
            refuse(case, &root, &server.with(CA).signed_by(&root), reasons);
        }
    });
}

#[test]
fn a_server_must_hold_its_key_speak_tls_and_not_rely_on_sha_1() {
    sealed(|| {
        let mut weak_root = String::new();
        // OpenSSL would not serve this certificate, but an API server does.
        let cluster = Cluster::start_with(1, |server| {
            let root = CertificateBuilder::new(server.host(), "root").with(CA).self_signed();
            let weak = CertificateBuilder::new(server.host(), "weak").with("subjectAltName=DNS:weak.example");
            let weak = weak.signing("-md sha1").signed_by(&root);
            let [certificate, key] = [&weak.certificate, &weak.key].map(|pem| scratch_file(pem));
            server.set_flag("tls-sni-cert-key", format!("{},{}", certificate.display(), key.display()));
            weak_root = root.certificate;
        });
        let (peers, host) = (Peers::new(&cluster), cluster.add_host("front"));
        peers.refuse("SHA-1", ["insecure algorithm", "is signed in a way that is not accepted"], |proxy| {
            proxy.config_map().write("ca.crt", &weak_root);
            let entry = first_server(&cluster).with(json!({"tls-server-name": "weak.example"}));
            set_kubeconfig(proxy, entry, pod_token());
        });

        let _plain = host.haproxy("listen plain\n mode http\n bind :443");
        let pinned = serving(&host).self_signed();
        let reasons = ["HTTP response to HTTPS client", "it does not speak TLS"];
        peers.refuse("plain HTTP", reasons, trusting(&host, &pinned.certificate));

        for (name, version) in [("tls-1-2", &TLS12), ("tls-1-3", &TLS13)] {
            let host = cluster.add_host(name);
            let [pinned, other] = [(); 2].map(|()| serving(&host).self_signed());
            serve_with_wrong_key(&host, version, &KeyPair { key: other.key, ..pinned.clone() });
            let reasons = ["invalid signature by the server", "did not prove that it holds"];
            peers.refuse(name, reasons, trusting(&host, &pinned.certificate));
        }
    });
}

/// Serves TLS with a key that does not match the certificate. A real server would refuse to start.
fn serve_with_wrong_key(host: &Host, version: &'static SupportedProtocolVersion, pair: &KeyPair) {
    let key = PrivateKeyDer::from_pem_slice(pair.key.as_bytes()).expect("openssl writes PEM");
    let certificate =
        CertificateDer::from_pem_slice(pair.certificate.as_bytes()).expect("openssl writes PEM");
    let pair = CertifiedKey::new(vec![certificate], any_supported_type(&key).expect("it is a P-256 key"));
    let config =
        ServerConfig::builder_with_provider(default_provider().into()).with_protocol_versions(&[version]);
    let config = config.expect("both versions are built in").with_no_client_auth();
    let config = Arc::new(config.with_cert_resolver(Arc::new(SingleCertAndKey::from(pair))));
    let listener = host.run(|| TcpListener::bind((host.ip(Family::V4), 443))).expect("listen");
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            drop(
                ServerConnection::new(Arc::clone(&config)).expect("start a session").complete_io(&mut client),
            );
        }
    });
}

#[test]
fn client_keys_that_go_accepts_are_accepted() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut peers, host) = (Peers::new(&cluster), cluster.gateway());
        let key = fs::read_to_string(cluster.authority().folder().join("ca.key")).unwrap();
        let authority = KeyPair { certificate: cluster.authority().certificate(), key };
        let client = CertificateBuilder::new(host, USER).with(FOR_CLIENTS);
        let issue = |key| client.key(key).signed_by(&authority);
        let rewritten =
            |pair: KeyPair, rewrite: &dyn Fn(&str) -> String| KeyPair { key: rewrite(&pair.key), ..pair };
        let traditional = |key: &str| {
            host.exec("openssl", &["pkey", "-traditional", "-in", scratch_file(key).to_str().unwrap()])
        };
        let parameters = host.exec("openssl", &["ecparam", "-name", "secp521r1"]);
        let usual = issue(P256);
        let both = format!("{}{}", usual.key, usual.certificate).replace('\n', "\r\n");
        let using = |pair: KeyPair| {
            let entry = first_server(&cluster);
            move |proxy: &mut Proxy| {
                set_certificate(proxy, &pair);
                let user = json!({"client-certificate": "client.crt", "client-key": "client.key"});
                set_kubeconfig(proxy, entry.clone(), user);
            }
        };

        for (case, pair) in [
            ("P-521 in PKCS #8", issue(P521)),
            ("P-521 in SEC 1", rewritten(issue(P521), &|key| format!("{parameters}{}", traditional(key)))),
            ("RSA in PKCS #1", rewritten(issue("rsa:2048"), &traditional)),
            ("Talos's label", rewritten(issue("ed25519"), &|key| key.replace("PRIVATE", "ED25519 PRIVATE"))),
            ("a wrong label", rewritten(issue(P384), &|key| key.replace("PRIVATE", "RSA PRIVATE"))),
            ("one file with CRLF", KeyPair { certificate: both.clone(), key: both }),
            ("X.509 v1", CertificateBuilder::new(host, USER).signed_by(&authority)),
        ] {
            let [_, mut nodegate] = peers.serve(case, using(pair));
            wait_until_authenticated_as(&mut nodegate, USER);
        }

        let mismatched = KeyPair { key: issue(P521).key, ..issue(P521) };
        peers.refuse("another's key", ["does not match", "is not the key of"], using(mismatched));
        let encrypt = |key: &str| {
            let file = scratch_file(key);
            host.exec("openssl", &["pkey", "-aes256", "-passout", "pass:word", "-in", file.to_str().unwrap()])
        };
        peers.refuse(
            "encrypted",
            ["private key", "should be unencrypted"],
            using(rewritten(usual, &encrypt)),
        );
    });
}

#[test]
fn the_relay_accepts_the_same_certificates() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let host = cluster.add_host("front");
        let root = CertificateBuilder::new(&host, "root").key(P521).with(CA).self_signed();
        let presented = serving(&host).key(P521).with(CA).signing("-md sha512").signed_by(&root);
        let _front = front_proxy(&cluster, &host, &presented, "alpn h2", "");
        let token = json!({"token": cluster.api().token("kube-system", "kube-proxy")});
        let entry = json!({"server": url(&host), "certificate-authority": scratch_file(&root.certificate)});
        let file = scratch_file(&kubeconfig(entry, token));

        for (name, flag) in [
            ("anonymous", format!("--api-server={}", url(&host))),
            ("verifying", format!("--kubeconfig={}", file.display())),
        ] {
            let node = cluster.add_host(name);
            let relay =
                node.start("relay", Command::new(NODEGATE).args(["relay", "--no-api-discovery", &flag]));
            relay.wait_for_log("Connected to the API server");
            let [own, name] = [
                format!("--kubeconfig={}", file.display()),
                format!("--tls-server-name={}", host.ip(Family::V4)),
            ];
            let through = [&own, &name, "--server=https://127.0.0.1:7443", "--cache-dir=/run/cache"];
            assert_eq!(node.exec("kubectl", &[&through[..], &["get", "--raw=/readyz"]].concat()), "ok");
        }
    });
}
