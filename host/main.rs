//! The `caddis` command.

fn main() -> std::process::ExitCode {
    caddis::cli::main()
}
