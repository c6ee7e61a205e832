//! Real nats-servers, alone or three together.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Client, Process, ROOT, SCRATCH, request, wait_for};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    Oldest,
    Newest,
}

impl Version {
    pub const BOTH: [Self; 2] = [Self::Oldest, Self::Newest];

    pub fn program(self) -> &'static Path {
        static PROGRAMS: LazyLock<[PathBuf; 2]> = LazyLock::new(|| {
            ["oldest", "newest"].map(|which| {
                let found = Command::new(format!("{ROOT}/scripts/nats-server"))
                    .arg(which)
                    .output()
                    .unwrap();
                assert!(found.status.success(), "{}", String::from_utf8_lossy(&found.stderr));
                String::from_utf8(found.stdout).unwrap().trim().into()
            })
        });
        &PROGRAMS[self as usize]
    }
}

/// A loopback port that stays this test's through restarts. It lies below the range that systems
/// hand out, and a lock keeps other tests off it.
pub struct Port {
    pub number: u16,
    _lock: File,
}

impl Port {
    pub fn reserve() -> Self {
        let folder = Path::new(SCRATCH).join("ports");
        fs::create_dir_all(&folder).unwrap();
        let claim = |number: u16| {
            let lock = File::create(folder.join(number.to_string())).ok()?;
            lock.try_lock().ok()?;
            // It must not listen: a child that another test is starting holds it open for a moment.
            let socket = tokio::net::TcpSocket::new_v4().unwrap();
            socket.set_reuseaddr(true).unwrap();
            socket.bind(([127, 0, 0, 1], number).into()).ok().map(|()| Self { number, _lock: lock })
        };
        (0..1_000).find_map(|_| claim(fastrand::u16(20_000..30_000))).unwrap()
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.number)
    }
}

/// Signs a host in as the user that [`denying`] restricts.
pub const AS_APP: &str = "nats = { user = \"app\", password = \"app\" }\n";

/// Settings under which `app` may not publish to `subject`. The test's own client may.
pub fn denying(subject: &str) -> String {
    let app =
        format!("user: app, password: app, permissions {{ publish {{ deny: [{subject:?}] }} }}");
    format!(
        "authorization {{ users: [{{ user: test, password: test }}, {{ {app} }}] }}\nno_auth_user: test\n"
    )
}

pub struct Server {
    process: Option<Process>,
    pub port: Port,
    version: Version,
    folder: TempDir,
}

impl Server {
    pub fn start(version: Version, settings: &str) -> Self {
        let mut server = Self::stopped(version, settings);
        server.resume();
        server
    }

    pub fn stopped(version: Version, settings: &str) -> Self {
        let server =
            Self { process: None, port: Port::reserve(), version, folder: TempDir::new().unwrap() };
        server.configure(settings);
        server
    }

    /// Takes effect at the next start. `STORE` stands for the data folder.
    pub fn configure(&self, settings: &str) {
        let jetstream =
            if settings.contains("STORE") { "" } else { "jetstream { store_dir: STORE }" };
        let text = format!(
            "listen: 127.0.0.1:{0}\nserver_name: n{0}\n{jetstream}\n{settings}\n",
            self.port.number
        );
        fs::write(
            self.folder.path().join("conf"),
            text.replace("STORE", &format!("{:?}", self.folder.path())),
        )
        .unwrap();
    }

    pub fn reload(&self, settings: &str) {
        let reloads = || self.process().log().matches("Reloaded server configuration").count();
        let before = reloads();
        self.configure(settings);
        self.process().signal(Signal::HUP);
        wait_for("the server's reload", || (reloads() > before).then_some(()));
    }

    pub fn resume(&mut self) {
        let process = Process::spawn(
            Command::new(self.version.program()).arg("-c").arg(self.folder.path().join("conf")),
        );
        self.process.insert(process).wait_for_log("Server is ready");
    }

    pub fn stop(&mut self) {
        let mut process = self.process.take().unwrap();
        process.signal(Signal::INT);
        process.exit_code();
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    pub fn url(&self) -> String {
        self.port.url()
    }
}

/// A server's HTTP monitoring.
pub struct Monitor(Port);

impl Monitor {
    pub fn with_server() -> (Self, Server) {
        let port = Port::reserve();
        let server = Server::start(Version::Newest, &format!("http: 127.0.0.1:{}", port.number));
        (Self(port), server)
    }

    pub fn get(&self, path: &str) -> Value {
        let reply = request(self.0.number, &format!("GET {path}"), &[], "").unwrap();
        serde_json::from_slice(&reply.body).unwrap()
    }
}

pub struct Cluster {
    pub servers: Vec<Server>,
    _routes: Vec<Port>,
}

impl Cluster {
    /// On 2.10 a new node now and then never hears of the leader, so a cluster may take two tries.
    pub fn start(version: Version, size: usize) -> Self {
        Self::start_with(version, size, "")
    }

    pub fn start_with(version: Version, size: usize, more: &str) -> Self {
        wait_for("JetStream to be ready", || Self::try_start(version, size, more))
    }

    fn try_start(version: Version, size: usize, more: &str) -> Option<Self> {
        let routes: Vec<Port> = (0..size).map(|_| Port::reserve()).collect();
        let urls: Vec<String> = routes.iter().map(Port::url).collect();
        let settings = |route: &Port| match size {
            1 => more.to_owned(),
            _ => format!(
                "cluster {{ name: c, listen: 127.0.0.1:{}, routes: {urls:?}, no_advertise: true }}\n{more}",
                route.number
            ),
        };
        let cluster = Self {
            servers: routes.iter().map(|route| Server::start(version, &settings(route))).collect(),
            _routes: routes,
        };
        let client = Client::connect(&cluster.urls());
        let probe = json!({ "name": "PROBE", "num_replicas": size });
        let deadline = Instant::now() + Duration::from_secs(20);
        let is_ready = wait_for("the cluster to form", || {
            let is_ready = client.try_api("STREAM.CREATE.PROBE", probe.clone()).is_some();
            (is_ready || Instant::now() > deadline).then_some(is_ready)
        });
        is_ready.then_some(cluster)
    }

    pub fn urls(&self) -> String {
        self.servers.iter().map(Server::url).collect::<Vec<_>>().join(",")
    }
}
