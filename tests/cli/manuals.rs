//! `completions` and `man`, which need no driver.

use std::process::Command;

use crate::world::*;

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = run(&format!("completions {shell}")).ok();
        assert!(script.contains("empty-cache") && script.contains("min-free"), "{shell}");
    }
    let complete = r#"source <("$0" completions bash); COMP_WORDS=(vramscope pi); COMP_CWORD=1
        _vramscope vramscope pi vramscope; echo "${COMPREPLY[@]}""#;
    assert_eq!(Ran::of(Command::new("bash").args(["-c", complete, VRAMSCOPE])).ok(), "pick\n");
    assert_eq!(run("completions dos").code, 2);
}

#[test]
fn the_man_page_holds_every_commands_flags() {
    let page = run("man").ok();
    for words in [".TH vramscope 1", "VRAMSCOPE PICK", "min\\-free", "Exit codes", "vramscope smi"] {
        assert!(page.contains(words), "{page} lacks {words}");
    }
}
