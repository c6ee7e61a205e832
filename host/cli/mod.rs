//! The command line. Data goes to standard output, and logs to standard error.

mod check;
mod context;
mod dev;
mod dlq;
mod output;
mod pause;
mod publish;
mod run;
mod status;

use std::io::{self, IsTerminal as _};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use crate::config::ConfigError;
use crate::model::text::Line;
use crate::sandbox::{self, Layout};
use context::Context;

/// Runs sandboxed WebAssembly components as message handlers on NATS JetStream.
#[derive(Parser)]
#[command(
    name = "caddis",
    version,
    after_help = "Exit status: 0 for success, 1 for a failure, 2 for a wrong call or config."
)]
struct Cli {
    #[command(flatten)]
    context: Context,
    /// How log lines look
    #[arg(long, global = true, env = "CADDIS_LOG_FORMAT", default_value = "text")]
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
    /// Run the pipelines until SIGTERM, then drain
    Run,
    /// Run on a private nats-server, and show each output and failure
    Dev,
    /// Validate the config, the handlers and the broker's state
    Check(check::Args),
    /// Store test messages
    Publish(publish::Args),
    /// Show each pipeline's state and counts
    Status(status::Args),
    /// Stop a pipeline on every host, until it is resumed
    Pause(pause::Args),
    /// End a pause
    Resume(pause::Args),
    /// Read, replay and drop dead letters
    #[command(subcommand)]
    Dlq(dlq::Command),
    #[command(name = sandbox::COMPILE_COMMAND, hide = true)]
    Compile { layout: Layout },
}

pub fn main() -> ExitCode {
    let Err(error) = start(Cli::parse()) else { return ExitCode::SUCCESS };
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        // The reader, such as `head`, has all that it wants.
        return ExitCode::SUCCESS;
    }
    if let Some(mistake) = error.downcast_ref::<ConfigError>() {
        eprintln!("{mistake}");
        return ExitCode::from(2);
    }
    eprintln!("error: {}", Line(&format!("{error:#}")));
    ExitCode::FAILURE
}

fn start(Cli { context, log_format, command }: Cli) -> anyhow::Result<()> {
    if let Command::Compile { layout } = command {
        return sandbox::compile_from_stdin(layout);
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
            Command::Run => run::run(&context).await,
            Command::Dev => dev::run(&context).await,
            Command::Check(args) => check::run(&context, args).await,
            Command::Publish(args) => publish::run(&context, args).await,
            Command::Status(args) => status::run(&context, args).await,
            Command::Pause(args) => pause::run(&context, args, true).await,
            Command::Resume(args) => pause::run(&context, args, false).await,
            Command::Dlq(command) => dlq::run(&context, command).await,
            Command::Compile { .. } => Ok(()),
        }
    });
    // Dropping the tasks ends a compiler child; a blocked read of standard input is not waited for.
    runtime.shutdown_timeout(std::time::Duration::from_millis(100));
    result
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
        .with_writer(io::stderr)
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
