//! Objects that must not outlast the command, even if it is interrupted.

use std::collections::BTreeMap;
use std::sync::Once;

use model::{Api, Error, Object, ObjectRef};
use parking_lot::{Mutex, RwLock};
use terminal::{Page, Style};
use tokio::signal::unix::{SignalKind, signal};

/// The exit status of a command that a shell's Ctrl-C has ended.
const INTERRUPTED: i32 = 130;

static EXISTING: Mutex<BTreeMap<ObjectRef, Api>> = Mutex::new(BTreeMap::new());
/// Each creation holds this for reading. An interrupt takes it for good, so that nothing is made after the clean-up.
static CREATIONS: RwLock<()> = RwLock::new(());
static MESSAGE: Mutex<String> = Mutex::new(String::new());

/// An object in the cluster, which is deleted when this is dropped.
pub struct Temporary {
    /// The object, as the server returned it.
    pub object: Object,
    api: Api,
}

impl Temporary {
    /// Creates the object, whose name must be a random one.
    pub fn create(api: &Api, object: serde_json::Value) -> Result<Self, Error> {
        let (object, _creating) = (Object::from_json(object), CREATIONS.read());
        let object = match api.create(&object, &object) {
            // A request that is repeated after a broken connection conflicts with its own first attempt.
            Err(error) if error.code() == Some(409) => api.get(&object)?.ok_or(error)?,
            outcome => outcome?,
        };
        EXISTING.lock().insert((*object).clone(), api.clone());
        Ok(Self { object, api: api.clone() })
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        delete(&self.api, &self.object);
        EXISTING.lock().remove(&self.object);
    }
}

fn delete(api: &Api, object: &ObjectRef) {
    if let Err(error) = api.delete(object) {
        Page::of(|page| {
            page.labelled(0, Style::Warning, "warning:", format_args!("{object} is left: {error}"))
        })
        .eprint();
    }
}

/// From now on, SIGINT and SIGTERM delete every [`Temporary`], print `message` and end the process.
/// A later call replaces the message.
pub fn on_interrupt(message: &str) {
    static HANDLER: Once = Once::new();
    message.clone_into(&mut MESSAGE.lock());
    // Without the handler a signal still ends the command, and the cluster removes the pods later.
    HANDLER.call_once(|| drop(handle_signals()));
}

fn handle_signals() -> std::io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let listen = |kind| runtime.block_on(async { signal(kind) });
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    let mut next_signal = move || {
        runtime.block_on(async {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
        });
    };
    std::thread::Builder::new().name("interrupt".into()).spawn(move || {
        next_signal();
        Page::of(|page| page.labelled_lines(0, Style::Warning, "interrupted:", &*MESSAGE.lock())).eprint();
        std::thread::spawn(clean_up_and_exit);
        // The clean-up hangs while the API server is down, so a second signal does not wait for it.
        next_signal();
        std::process::exit(INTERRUPTED);
    })?;
    Ok(())
}

fn clean_up_and_exit() {
    // Both locks are kept, which stops the command's own threads at their next pod.
    let (_no_creations, existing) = (CREATIONS.write(), EXISTING.lock());
    model::parallel(&Vec::from_iter(existing.iter()), |(object, api)| delete(api, object));
    std::process::exit(INTERRUPTED);
}
