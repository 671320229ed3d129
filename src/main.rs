//! The `vramscope` executable.

fn main() -> std::process::ExitCode {
    vramscope::main()
}
