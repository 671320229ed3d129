//! The commands that put the agent within a Python's reach.

use super::args::{Hook, HookVerb, Options};
use super::{Done, Failure, print, print_exact, print_json};
use crate::monitor::agent::bundle;
use crate::monitor::agent::hook::{self, Python, Status};

pub fn hook(options: &Options, request: &Hook) -> Done {
    if !matches!(request.verb, HookVerb::Status) {
        options.policy().allow_changes().map_err(|why| Failure::Failed(why.advice(&[]).to_string()))?;
    }
    let python = Python::find(request.python.as_deref()).map_err(Failure::Failed)?;
    let status = || hook::status(&python, request.user);
    let text = match request.verb {
        HookVerb::Install => format!(
            "Installed the hook in {}.\nJobs and notebook kernels that {} starts from now on are attached.\n",
            hook::install(&python, request.user).map_err(Failure::Failed)?.display(),
            python.executable.display()
        ),
        HookVerb::Remove => {
            let sites = hook::remove(&python, request.user).map_err(Failure::Failed)?;
            let mut text: String =
                sites.iter().map(|site| format!("Removed the hook from {}.\n", site.display())).collect();
            if let Some(site) = status().site {
                text +=
                    &format!("Your user site, {}, has a hook; add --user to remove it.\n", site.display());
            }
            if text.is_empty() { "There is no hook to remove.\n".into() } else { text }
        }
        HookVerb::Status => describe(&status()),
    };
    if options.json { print_json(&status()) } else { print(&text) }
}

fn describe(status: &Status) -> String {
    let python = status.python.display();
    match status.site.map(|site| site.display()) {
        None => format!("{python} has no hook. `vramscope hook install` adds it.\n"),
        Some(site) if status.current => format!("{python} has the hook, in {site}.\n"),
        Some(site) => format!(
            "{python} has a hook in {site} that is incomplete or from another version. \
             `vramscope hook install` replaces it.\n"
        ),
    }
}

pub fn python_path() -> Done {
    print_exact(&format!("{}\n", bundle::bootstrap().map_err(Failure::Failed)?.display()))
}
