//! The two limits that Covey is measured against: one bare TCP copy, and a bare loop that does only
//! the work that no verified, encrypted transfer can avoid.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::Parser;
use covey_chunking::{CompressionPolicy, Compressor};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

const BLOCK_BYTES: usize = 256 << 10;
const STREAMS: usize = 4;

#[derive(Parser)]
enum Command {
    /// Takes one TCP connection into a file. Prints a line once it listens
    Receive { listen: SocketAddr, file: PathBuf },
    /// Sends a file over TCP, and waits until it has all been written
    Send { to: SocketAddr, file: PathBuf },
    /// Makes each copy by read, TLS over loopback, BLAKE3 and write, on four streams
    Loop { file: PathBuf, copies: Vec<PathBuf> },
    /// Prints the seconds that a source spends finding out that a file of noise will not compress
    Probe { file: PathBuf },
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Receive { listen, file } => {
            let listener = TcpListener::bind(listen)?;
            println!("listening");
            io::copy(&mut listener.accept()?.0, &mut File::create(file)?)?;
        }
        Command::Send { to, file } => {
            let mut socket = TcpStream::connect(to)?;
            io::copy(&mut File::open(file)?, &mut socket)?;
            socket.shutdown(std::net::Shutdown::Write)?;
            ensure!(socket.read(&mut [0])? == 0, "the receiver sent data");
        }
        Command::Loop { file, copies } => bare_loop(&file, &copies)?,
        Command::Probe { file } => println!("{}", probe(&file)?.as_secs_f64()),
    }
    Ok(())
}

/// Times the tries at compressing a file, in the smallest pieces, which cost the most for each byte.
fn probe(file: &Path) -> anyhow::Result<Duration> {
    let mut file = File::open(file)?;
    let mut piece = vec![0; 32 << 10];
    let mut policy = CompressionPolicy::default();
    let mut compressor = Compressor::default();
    let began = Instant::now();
    let mut spent = Duration::ZERO;
    while file.read_exact(&mut piece).is_ok() {
        let start = began.elapsed();
        if policy.should_try(start, piece.len()) {
            ensure!(compressor.compress(&piece).is_none(), "the file is not noise");
            policy.handle_tried(began.elapsed() - start, false);
        }
        spent += began.elapsed() - start;
    }
    Ok(spent)
}

fn bare_loop(file: &Path, copies: &[PathBuf]) -> anyhow::Result<()> {
    let (client, server) = tls_configs()?;
    std::thread::scope(|scope| {
        let stream = |first| {
            let client = &client;
            let server = &server;
            scope.spawn(move || {
                copies
                    .iter()
                    .skip(first)
                    .step_by(STREAMS)
                    .try_for_each(|to| copy(file, to, client, server))
            })
        };
        Vec::from_iter((0..STREAMS).map(stream))
            .into_iter()
            .try_for_each(|thread| thread.join().ok().context("a stream panicked")?)
    })
}

fn copy(
    from: &Path,
    to: &Path,
    client: &Arc<ClientConfig>,
    server: &Arc<ServerConfig>,
) -> anyhow::Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let connection = ClientConnection::new(client.clone(), "localhost".try_into()?)?;
    let mut sender = StreamOwned::new(connection, TcpStream::connect(listener.local_addr()?)?);
    let mut receiver =
        StreamOwned::new(ServerConnection::new(server.clone())?, listener.accept()?.0);
    let source = File::open(from)?;
    let size_bytes = from.metadata()?.len();
    let mut dest = File::create(to)?;
    std::thread::scope(|scope| {
        let sending = scope.spawn(|| {
            each_block(source, size_bytes, |block| sender.write_all(block))
                .and_then(|()| sender.flush())
        });
        let mut hasher = blake3::Hasher::new();
        each_block(&mut receiver, size_bytes, |block| {
            hasher.update(block);
            dest.write_all(block)
        })?;
        println!("{}", hasher.finalize());
        Ok(sending.join().ok().context("a sender panicked")??)
    })
}

fn each_block(
    mut from: impl Read,
    mut left: u64,
    mut handle: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; BLOCK_BYTES];
    while left > 0 {
        let block = &mut buffer[..left.min(BLOCK_BYTES as u64) as usize];
        from.read_exact(block)?;
        handle(block)?;
        left -= block.len() as u64;
    }
    Ok(())
}

/// The cipher and provider that Covey's own links use.
#[expect(deprecated, reason = "it must be the provider that Covey uses")]
fn tls_configs() -> anyhow::Result<(Arc<ClientConfig>, Arc<ServerConfig>)> {
    let cipher_suites = vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256];
    let provider = Arc::new(CryptoProvider { cipher_suites, ..ring::default_provider() });
    let rcgen::CertifiedKey { cert, signing_key } =
        rcgen::generate_simple_self_signed(["localhost".into()])?;
    let mut roots = RootCertStore::empty();
    roots.add(cert.der().clone())?;
    let client = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let server =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let key = PrivatePkcs8KeyDer::from(signing_key.serialize_der()).into();
    let server = server.with_no_client_auth().with_single_cert(vec![cert.der().clone()], key)?;
    Ok((client.with_root_certificates(roots).with_no_client_auth().into(), server.into()))
}
