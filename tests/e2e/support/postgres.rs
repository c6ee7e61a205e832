//! A real PostgreSQL server, and a real PgBouncer in front of it.

use std::fs;
use std::os::unix::fs::{PermissionsExt as _, chown};
use std::os::unix::process::CommandExt as _;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;
use tokio_postgres::{NoTls, SimpleQueryMessage};

use super::{Certificates, Port, Process, ROOT, RUNTIME, SCRATCH, wait_for, wait_until};

/// That of the role `app`, which owns the database `app` and is no superuser.
pub const PASSWORD: &str = "sesame-7f3a";
const NOBODY: u32 = 65_534;

/// Neither server runs as root.
fn command(program: &str, folder: &Path) -> Command {
    let found = Command::new(format!("{ROOT}/scripts/postgres")).arg(program).output().unwrap();
    assert!(found.status.success(), "{}", String::from_utf8_lossy(&found.stderr));
    let mut command = Command::new(String::from_utf8(found.stdout).unwrap().trim());
    command.current_dir(folder).env_clear().env("PATH", "/usr/bin:/bin").env("LC_ALL", "C");
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

fn hand_over(path: &Path) {
    if geteuid().is_root() {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

fn folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    hand_over(folder.path());
    folder
}

fn succeed(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn copy(from: &Path, to: &Path) {
    succeed(Command::new("cp").arg("-a").arg(from).arg(to));
}

/// A new cluster, which is far quicker to copy than to make.
static TEMPLATE: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = folder();
    let version = succeed(command("initdb", folder.path()).arg("--version"));
    let version = String::from_utf8(version).unwrap().replace(|c: char| !c.is_alphanumeric(), "");
    let template = Path::new(SCRATCH).join(format!("{version}-{}", geteuid().as_raw()));
    let lock = fs::File::create(template.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !template.exists() {
        let options =
            ["data", "--no-sync", "--wal-segsize=1", "--username=admin", "--encoding=UTF8"];
        succeed(command("initdb", folder.path()).args(options));
        let draft = template.with_extension(std::process::id().to_string());
        copy(&folder.path().join("data"), &draft);
        fs::rename(draft, &template).unwrap();
    }
    template
});

/// Gives a server its own copies, since it refuses a key that others can read.
fn install(certificates: &Certificates, folder: &Path) {
    for name in ["ca", "cert", "key"] {
        let file = folder.join(format!("{name}.pem"));
        fs::copy(certificates.path(name), &file).unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
        hand_over(&file);
    }
}

pub struct Postgres {
    process: Option<Process>,
    pub port: Port,
    folder: TempDir,
    client: Mutex<Option<Arc<tokio_postgres::Client>>>,
}

impl Postgres {
    /// `settings` are lines of postgresql.conf.
    pub fn start(settings: &str) -> Self {
        Self::start_with(settings, "host all all 127.0.0.1/32 scram-sha-256", None)
    }

    /// `logins` are lines of pg_hba.conf.
    pub fn start_with(settings: &str, logins: &str, certificates: Option<&Certificates>) -> Self {
        let (folder, port) = (folder(), Port::reserve());
        let data = folder.path().join("data");
        copy(&TEMPLATE, &data);
        certificates.iter().for_each(|certificates| install(certificates, &data));
        let tls = "ssl = on\nssl_cert_file = 'cert.pem'\nssl_key_file = 'key.pem'\nssl_ca_file = 'ca.pem'";
        // What a killed process has written is still in the system's cache, so fsync adds nothing here.
        let settings = format!(
            "listen_addresses = '127.0.0.1'\nport = {}\nunix_socket_directories = '{}'\nfsync = off\n\
             jit = off\nshared_buffers = 32MB\ndynamic_shared_memory_type = mmap\ntimezone = 'UTC'\n{}\n{settings}\n",
            port.number,
            folder.path().display(),
            if certificates.is_some() { tls } else { "" },
        );
        fs::write(data.join("postgresql.conf"), settings).unwrap();
        fs::write(data.join("pg_hba.conf"), format!("local all all trust\n{logins}\n")).unwrap();
        let mut server = Self { process: None, port, folder, client: Mutex::default() };
        server.resume();
        let admin = server.connect("admin", "postgres").unwrap();
        for statement in [
            &format!("CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'"),
            "ALTER DATABASE template1 RENAME TO app",
            "ALTER DATABASE app OWNER TO app",
        ] {
            RUNTIME.block_on(admin.batch_execute(statement)).unwrap();
        }
        server
    }

    pub fn url(&self) -> String {
        url_at(self.port.number)
    }

    /// The table of the config that names it `main`.
    pub fn table(&self) -> String {
        format!("\n[databases.main]\nurl = \"{}\"\n", self.url())
    }

    pub fn socket_folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn resume(&mut self) {
        // It refuses to start while a process of the one that was killed is left.
        self.process = Some(wait_for("PostgreSQL to start", || {
            let mut process =
                Process::spawn(command("postgres", self.folder.path()).args(["-D", "data"]));
            let is_ready =
                |process: &Process| process.log().contains("ready to accept connections");
            wait_until("PostgreSQL to be ready", || is_ready(&process) || !process.is_running());
            process.is_running().then_some(process)
        }));
    }

    /// Each of its processes, none of which can start another meanwhile.
    pub fn signal_all(&self, signal: Signal) {
        let Some(process) = &self.process else { return };
        process.signal(Signal::STOP);
        let listed =
            Command::new("pgrep").args(["-P", &process.id().to_string()]).output().unwrap();
        for child in String::from_utf8(listed.stdout).unwrap().lines() {
            kill_process(Pid::from_raw(child.parse().unwrap()).unwrap(), signal).ok();
        }
        process.signal(signal);
    }

    /// It recovers from its log at the next start.
    pub fn kill(&mut self) {
        self.signal_all(Signal::KILL);
        self.process = None;
        *self.client.lock().unwrap() = None;
        // An orphan that nobody reaps would look alive.
        fs::remove_file(self.folder.path().join("data/postmaster.pid")).ok();
    }

    /// A session of its own, through none of the product's code.
    pub fn connect(
        &self,
        user: &str,
        database: &str,
    ) -> Result<tokio_postgres::Client, tokio_postgres::Error> {
        let mut config = tokio_postgres::Config::new();
        config.host_path(self.folder.path()).port(self.port.number).user(user).dbname(database);
        let (client, connection) = RUNTIME.block_on(config.connect(NoTls))?;
        RUNTIME.spawn(connection);
        Ok(client)
    }

    /// Runs statements as `app`. Each row comes back as text, with `|` between its values.
    #[track_caller]
    pub fn run(&self, statements: &str) -> Vec<String> {
        let connect = || Arc::new(self.connect("app", "app").unwrap());
        let client = self.client.lock().unwrap().get_or_insert_with(connect).clone();
        rows(&client, statements)
    }

    #[track_caller]
    pub fn run_as_admin(&self, statements: &str) -> Vec<String> {
        rows(&self.connect("admin", "app").unwrap(), statements)
    }

    /// Holds an advisory lock for as long as the result is kept.
    pub fn hold_lock(&self, lock: u8) -> tokio_postgres::Client {
        let client = self.connect("admin", "app").unwrap();
        rows(&client, &format!("SELECT pg_advisory_lock({lock})"));
        client
    }

    /// `from` is what follows that word.
    #[track_caller]
    pub fn count(&self, from: &str) -> usize {
        self.run(&format!("SELECT count(*) FROM {from}"))[0].parse().unwrap()
    }

    #[track_caller]
    pub fn wait_for_count(&self, from: &str, count: usize) {
        wait_until(&format!("{count} rows of {from}"), || self.count(from) == count);
    }
}

#[track_caller]
fn rows(client: &tokio_postgres::Client, statements: &str) -> Vec<String> {
    let row = |message: &SimpleQueryMessage| match message {
        SimpleQueryMessage::Row(row) => {
            Some(Vec::from_iter((0..row.len()).map(|at| row.get(at).unwrap_or("NULL"))).join("|"))
        }
        _ => None,
    };
    RUNTIME.block_on(client.simple_query(statements)).unwrap().iter().filter_map(row).collect()
}

pub fn url_at(port: u16) -> String {
    format!("postgres://app:{PASSWORD}@127.0.0.1:{port}/app")
}

impl Drop for Postgres {
    /// Only a server that ends by itself frees its shared memory.
    fn drop(&mut self) {
        self.signal_all(Signal::CONT);
        if let Some(process) = &mut self.process {
            process.signal(Signal::QUIT);
            process.exit_code();
        }
    }
}

/// In transaction mode, with TLS for its clients.
pub struct PgBouncer {
    _process: Process,
    pub port: Port,
    _folder: TempDir,
}

impl PgBouncer {
    pub fn start(server: &Postgres, connections: usize) -> Self {
        let (folder, port) = (folder(), Port::reserve());
        install(&Certificates::new(), folder.path());
        let settings = format!(
            "[databases]\napp = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\n\
             pool_mode = transaction\ndefault_pool_size = {connections}\nclient_tls_sslmode = require\n\
             client_tls_cert_file = cert.pem\nclient_tls_key_file = key.pem\n",
            server.port.number, port.number
        );
        fs::write(folder.path().join("pgbouncer.ini"), settings).unwrap();
        fs::write(folder.path().join("users"), format!("\"app\" \"{PASSWORD}\"\n")).unwrap();
        let process = Process::spawn(command("pgbouncer", folder.path()).arg("pgbouncer.ini"));
        process.wait_for_log("process up");
        Self { _process: process, port, _folder: folder }
    }
}
