//! The command line. Data goes to standard output, and logs to standard error.

mod backup;
mod build;
mod check;
mod context;
mod deploy;
mod dev;
mod diff;
mod dlq;
mod habits;
mod input;
mod invoke;
mod new;
mod outcome;
mod output;
mod pause;
mod progress;
mod project;
mod prompt;
mod publish;
mod rerun;
mod run;
mod state;
mod status;
mod test;
mod timers;
mod trace;
mod update;
mod wrap;

use std::io::{self, IsTerminal as _};
use std::process::ExitCode;

use clap::{CommandFactory as _, Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use crate::config::{Config, ConfigError};
use crate::model::concealed;
use crate::model::text::Line;
use crate::sandbox;
use context::Context;

/// Runs sandboxed WebAssembly components as message handlers on NATS JetStream. Each pipeline in
/// the config file gives the messages of a stream to one handler.
#[derive(Parser)]
#[command(
    name = "caddis",
    version,
    after_help = examples(&["new greeter", "dev", "publish names.new sample.json"])
        + "\n\nExit status: 0 for success, 1 for a failure, 2 for a mistake in the command or the config, 3 for a canary that was rolled back."
)]
struct Cli {
    #[command(flatten)]
    context: Context,
    /// The format of log lines
    #[arg(long, global = true, help_heading = context::GLOBAL, env = "CADDIS_LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
    #[command(subcommand)]
    command: Command,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    /// Create a handler project that is ready to build, test and run
    #[command(after_help = examples(&["new greeter", "new greeter --lang python"]))]
    New(new::Args),
    /// Replace a project's copy of the SDK with the one in this program
    #[command(after_help = examples(&["update", "update greeter --dry-run"]))]
    Update(update::Args),
    /// Build the handlers, by running the `build` command under [dev] in the config
    #[command(after_help = examples(&["build"]))]
    Build,
    /// Turn a core WebAssembly module into a component; a Go project's build calls this
    #[command(after_help = examples(&["wrap caddis/component.wat module.wasm --out handler.wasm"]))]
    Wrap(wrap::Args),
    /// Run the config on a temporary nats-server, print each output and failure, and reload on
    /// every change
    #[command(after_help = examples(&["dev", "dev -c staging.toml"]))]
    Dev,
    /// Run a handler on one message and show what it would do, without publishing or storing
    /// anything
    #[command(after_help = examples(&["invoke price.wasm order.json", "invoke --dlq 42", "invoke --dlq 42 fixed.wasm"]))]
    Invoke(invoke::Args),
    /// Run the test cases in tests/*.toml against the handlers, with no broker
    #[command(after_help = examples(&["test", "test tests/refunds.toml --no-build"]))]
    Test(test::Args),
    /// Run stored messages through the old and a new version of a handler, and show what differs
    #[command(after_help = examples(&["diff price new.wasm", "diff price new.wasm --dlq"]))]
    Diff(diff::Args),
    /// Check the config, the handlers and the broker, and say what `run` would create or change
    #[command(after_help = examples(&["check", "check --offline -c production.toml"]))]
    Check(check::Args),
    /// Start a host, which runs the pipelines; SIGHUP reloads the config, and SIGTERM stops it
    /// gracefully
    #[command(after_help = examples(&["run", "run -c /etc/caddis/config.toml --log-format json"]))]
    Run,
    /// Send a new version of a pipeline's handler to every running host
    #[command(after_help = examples(&["deploy price price.wasm --note fix-rounding", "deploy price price.wasm --canary 10 --for 5m"]))]
    Deploy(deploy::Args),
    /// Make a canary the live version now, without waiting for its trial to end
    #[command(after_help = examples(&["promote price"]))]
    Promote(deploy::Target),
    /// Cancel a canary, or go back to an earlier version of a handler
    #[command(after_help = examples(&["rollback price", "rollback price 3fa9c1"]))]
    Rollback(deploy::RollbackArgs),
    /// List the versions that were deployed to a pipeline
    #[command(after_help = examples(&["versions price", "versions price --json"]))]
    Versions(deploy::Target),
    /// Publish a file or standard input to a stream
    #[command(after_help = examples(&["publish orders.new order.json -H Tenant:north", "publish orders.new orders.jsonl --lines"]))]
    Publish(publish::Args),
    /// Show each pipeline's state, backlog and hosts, and why it is blocked if it is
    #[command(after_help = examples(&["status", "status --watch"]))]
    Status(status::Args),
    /// Find a message, and show what each pipeline has done with it
    #[command(after_help = examples(&["trace ORDERS 42", "trace ORDERS --match json:/id=1234 --since 2h"]))]
    Trace(trace::Args),
    /// Stop a pipeline, or one of its keys, on every host until you resume it
    #[command(after_help = examples(&["pause price", "pause deliver --key acme"]))]
    Pause(pause::Args),
    /// Resume a pipeline or a key that is paused
    #[command(after_help = examples(&["resume price", "resume deliver --key acme"]))]
    Resume(pause::Args),
    /// Read, replay and delete dead letters, which are the messages that failed for good
    #[command(subcommand, after_help = examples(&["dlq summary", "dlq show 42", "dlq replay 42"]))]
    Dlq(dlq::Command),
    /// Run messages that are still in the stream through one pipeline again
    #[command(after_help = examples(&["rerun price --since 2h --dry-run", "rerun price --since 2h --rate 500/s --wait"]))]
    Rerun(rerun::Args),
    /// Read, change, back up and restore the values that a pipeline keeps for its keys
    #[command(subcommand, after_help = examples(&["state get balance acct-7", "state export balance backup.jsonl"]))]
    State(state::Command),
    /// List and cancel a pipeline's timers and reminders
    #[command(subcommand, after_help = examples(&["timers list remind", "timers cancel remind --key order-7"]))]
    Timers(timers::Command),
    /// Print the config's JSON Schema, for editors
    #[command(after_help = examples(&["schema"]))]
    Schema,
    /// Print completions for a shell
    #[command(after_help = examples(&["completions bash", "completions zsh"]))]
    Completions { shell: clap_complete::Shell },
    #[command(name = sandbox::COMPILE_COMMAND, hide = true)]
    Compile(sandbox::CompileJob),
}

fn examples(calls: &[&str]) -> String {
    calls.iter().fold("Examples:".into(), |all, call| all + "\n  caddis " + call)
}

pub fn main() -> ExitCode {
    let cli = Cli::try_parse()
        .unwrap_or_else(|error| habits::with_hint(error, std::env::args_os()).exit());
    let is_a_judgement = matches!(
        cli.command,
        Command::Test(_) | Command::Diff(_) | Command::Invoke(_) | Command::Check(_)
    );
    let Err(error) = start(cli) else { return ExitCode::SUCCESS };
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        // The reader, such as `head`, has all that it wants. A judgement that was cut short is no pass.
        return if is_a_judgement { ExitCode::FAILURE } else { ExitCode::SUCCESS };
    }
    if let Some(mistake) = error.downcast_ref::<ConfigError>() {
        eprintln!("{mistake}");
        return ExitCode::from(2);
    }
    eprintln!("error: {}", Line(&concealed::hide(format!("{error:#}"))));
    if error.is::<deploy::RolledBack>() { ExitCode::from(3) } else { ExitCode::FAILURE }
}

fn start(Cli { context, log_format, command }: Cli) -> anyhow::Result<()> {
    if let Command::Compile(job) = command {
        return sandbox::compile_from_stdin(job);
    }
    start_logging(log_format)?;
    // Guests have threads of their own, and the broker often shares the machine.
    let threads =
        std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2).min(8));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_name("caddis-io")
        .enable_all()
        .build()?;
    let result = runtime.block_on(async {
        match command {
            Command::New(args) => new::run(args),
            Command::Update(args) => update::run(args),
            Command::Build => build::run(&context).await,
            Command::Wrap(args) => wrap::run(args),
            Command::Invoke(args) => invoke::run(&context, args).await,
            Command::Test(args) => test::run(&context, args).await,
            Command::Diff(args) => diff::run(&context, args).await,
            Command::Schema => Ok(output::line(serde_json::to_string_pretty(&Config::schema())?)?),
            Command::Completions { shell } => {
                // Given standard output itself, it would panic on a closed pipe.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "caddis", &mut script);
                Ok(output::line(String::from_utf8_lossy(&script))?)
            }
            Command::Run => run::run(&context).await,
            Command::Dev => dev::run(&context).await,
            Command::Check(args) => check::run(&context, args).await,
            Command::Deploy(args) => deploy::deploy(&context, args).await,
            Command::Promote(target) => deploy::promote(&context, target).await,
            Command::Rollback(args) => deploy::roll_back(&context, args).await,
            Command::Versions(target) => deploy::versions(&context, target).await,
            Command::Publish(args) => publish::run(&context, args).await,
            Command::Status(args) => status::run(&context, args).await,
            Command::Trace(args) => trace::run(&context, args).await,
            Command::Pause(args) => pause::run(&context, args, true).await,
            Command::Resume(args) => pause::run(&context, args, false).await,
            Command::Dlq(command) => dlq::run(&context, command).await,
            Command::Rerun(args) => rerun::run(&context, args).await,
            Command::State(command) => state::run(&context, command).await,
            Command::Timers(command) => timers::run(&context, command).await,
            Command::Compile(_) => Ok(()),
        }
    });
    // Dropping the tasks ends a compiler child; a blocked read of standard input is not waited for.
    runtime.shutdown_timeout(std::time::Duration::from_millis(100));
    result
}

/// Standard error, which is given one whole line at a time.
struct LogWriter;

impl io::Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let shown = concealed::hide(String::from_utf8_lossy(line));
        io::stderr().write_all(shown.as_bytes()).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

/// Only Caddis and its guests log. Libraries' own logs can hold credentials.
fn start_logging(format: LogFormat) -> Result<(), ConfigError> {
    let level = std::env::var("CADDIS_LOG").unwrap_or_else(|_| "info".into());
    let level: tracing::Level = level.parse().map_err(|_| {
        ConfigError::plain(
            "CADDIS_LOG is not a level",
            "set it to error, warn, info, debug or trace",
        )
    })?;
    let filter = EnvFilter::new(format!("off,caddis={level},guest={level}"));
    let logger = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(|| LogWriter)
        .with_target(false)
        .log_internal_errors(false);
    match format {
        LogFormat::Text => logger
            .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
            .init(),
        LogFormat::Json => logger.json().flatten_event(true).init(),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_examples(command: &clap::Command) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let calls: Vec<&str> = help.lines().filter_map(|line| line.strip_prefix("  ")).collect();
        assert!(command.is_hide_set() || !calls.is_empty(), "{command} has no example");
        for call in calls {
            assert!(Cli::try_parse_from(call.split(' ')).is_ok(), "{call}");
        }
        command.get_subcommands().for_each(check_examples);
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        check_examples(&Cli::command());
    }
}
