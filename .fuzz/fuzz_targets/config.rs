//! Any input gives a configuration or an error, never a panic, and a printed configuration reads back the same.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match proxy_config::check_bytes(bytes, "input") {
        Ok(loaded) => {
            let printed = loaded.config.to_yaml();
            let again = proxy_config::check_bytes(printed.as_bytes(), "printed").expect("our own output");
            assert_eq!(again.config.to_yaml(), printed);
            drop((loaded.log_messages(), loaded.config.configz(&[])));
        }
        Err(error) => drop(error.to_string()),
    }
});
