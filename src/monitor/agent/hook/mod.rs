//! The hook: start-up files and a copy of the agent, which attach every job of one Python environment.
//!
//! This file chooses between the environment's own site and the user's.

mod python;
mod site;

use std::path::Path;

use serde::Serialize;

pub use self::python::Python;
use self::site::Site;

/// Its serialised form is part of the JSON contract.
#[derive(Debug, Serialize)]
pub struct Status<'a> {
    pub python: &'a Path,
    pub installed: bool,
    /// False when the files are incomplete, or another version's.
    pub current: bool,
    pub site: Option<&'a Path>,
}

pub fn status(python: &Python, user: bool) -> Status<'_> {
    let sites = [(!user).then_some(&*python.site), python.user_site.as_deref()];
    let site = sites.into_iter().flatten().find(|site| Site(site).has_hook());
    let current = site.is_some_and(|site| Site(site).is_current());
    Status { python: &python.executable, installed: site.is_some(), current, site }
}

/// Returns the site that it chose.
pub fn install(python: &Python, user: bool) -> Result<&Path, String> {
    let (name, (major, minor)) = (python.executable.display(), python.version);
    if python.version < (3, 8) {
        return Err(format!(
            "{name} is Python {major}.{minor}, and the agent needs 3.8; name another with --python"
        ));
    }
    // An environment is meant to be apart, and the user site would reach beyond it.
    let falls_back = python.is_system && python.user_site.is_some() && !Site(&python.site).is_writable();
    let site = Site(if user || falls_back { user_site(python)? } else { &python.site });
    let place = site.0.display();
    if !site.is_writable() {
        let or_user = if python.user_site.is_some() && !user && !falls_back { "add --user, " } else { "" };
        return Err(format!(
            "{place} is read-only to you; {or_user}ask its owner to install the hook, \
             or start jobs with `vramscope run -- COMMAND`"
        ));
    }
    let remedy = "`vramscope hook remove` clears what was written";
    site.install().map_err(|error| format!("cannot install the hook in {place}: {error}; {remedy}"))?;
    if !python.compile(&site.packages()) {
        return Err(format!("{name} could not compile the hook in {place}; {remedy}"));
    }
    Ok(site.0)
}

/// Returns the sites that it cleared: those of the ones that `install` may choose.
pub fn remove(python: &Python, user: bool) -> Result<Vec<&Path>, String> {
    let mut sites = if user {
        vec![user_site(python)?]
    } else {
        python.user_site.as_deref().filter(|_| python.is_system).into_iter().chain([&*python.site]).collect()
    };
    sites.retain(|site| Site(site).has_hook());
    for site in &sites {
        Site(site).remove().map_err(|error| {
            format!(
                "cannot remove the hook from {}: {error}; ask its owner, or turn it off with VRAMSCOPE_ATTACH=0",
                site.display()
            )
        })?;
    }
    Ok(sites)
}

fn user_site(python: &Python) -> Result<&Path, String> {
    let name = python.executable.display();
    python.user_site.as_deref().ok_or(format!("{name} ignores the user site; drop --user"))
}
