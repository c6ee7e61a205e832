//! `caddis wrap`, for a compiler that makes only core modules.

mod go;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, bail, ensure};
use wasm_encoder::{Component, ComponentSectionId, Encode as _, EntityType, SectionId};
use wasmparser::{BinaryReader, Parser, TypeRef, Validator};

#[derive(clap::Args)]
pub struct Args {
    /// A component in WebAssembly's text format, whose first core module is a placeholder
    shell: PathBuf,
    /// The core module to put in place of the placeholder
    module: PathBuf,
    /// The component to write
    #[arg(short, long, value_name = "FILE")]
    out: PathBuf,
}

pub fn run(Args { shell, module, out }: Args) -> anyhow::Result<()> {
    let around = wat::parse_file(&shell)?;
    ensure!(Parser::is_component(&around), "{} is not a component", shell.display());
    let inside = fs::read(&module).with_context(|| format!("cannot read {}", module.display()))?;
    ensure!(Parser::is_core_wasm(&inside), "{} is not a core module", module.display());
    let component = fill(&around, &inside)
        .with_context(|| format!("{} does not fit in {}", module.display(), shell.display()))?;
    write_whole(&out, &component).with_context(|| format!("cannot write {}", out.display()))
}

fn fill(shell: &[u8], module: &[u8]) -> anyhow::Result<Vec<u8>> {
    let module = go::ready_for_resets(module)?;
    let module = with_section(&module, SectionId::Import as u8, number_repeats)?.unwrap_or(module);
    let component = with_section(shell, ComponentSectionId::CoreModule as u8, |_| Ok(module))?
        .context("the component has no core module to replace")?;
    Validator::new().validate_all(&component)?;
    Ok(component)
}

/// A module or a component, with the contents of its first section of one kind changed, if it has one.
fn with_section(
    wasm: &[u8],
    id: u8,
    change: impl FnOnce(&[u8]) -> anyhow::Result<Vec<u8>>,
) -> anyhow::Result<Option<Vec<u8>>> {
    let mut sections = BinaryReader::new(wasm, 0);
    sections.read_bytes(Component::HEADER.len())?;
    while !sections.eof() {
        let (kind, start) = (sections.read_u8()?, sections.current_position());
        let size = sections.read_var_u32()?;
        let contents = sections.read_bytes(size as usize)?;
        if kind == id {
            let mut changed = wasm[..start].to_vec();
            change(contents)?[..].encode(&mut changed);
            changed.extend(&wasm[sections.current_position()..]);
            return Ok(Some(changed));
        }
    }
    Ok(None)
}

/// A component refuses a module that imports one name twice, so the second comes from `module#2`.
fn number_repeats(section: &[u8]) -> anyhow::Result<Vec<u8>> {
    let (mut imports, mut counts) = (Vec::new(), HashMap::<_, u32>::new());
    let mut section = BinaryReader::new(section, 0);
    let length = section.read_var_u32()?;
    length.encode(&mut imports);
    for _ in 0..length {
        let (module, name) = (section.read_string()?, section.read_string()?);
        let TypeRef::Func(signature) = section.read()? else {
            bail!("it imports `{name}`, which is not a function");
        };
        match *counts.entry((module, name)).and_modify(|count| *count += 1).or_insert(1) {
            1 => module.encode(&mut imports),
            count => format!("{module}#{count}").as_str().encode(&mut imports),
        }
        name.encode(&mut imports);
        EntityType::Function(signature).encode(&mut imports);
    }
    Ok(imports)
}

/// So that a running host never loads half a file.
fn write_whole(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let partial = path.with_added_extension(std::process::id().to_string());
    let written = fs::write(&partial, bytes);
    written.and_then(|()| fs::rename(&partial, path)).inspect_err(|_| _ = fs::remove_file(&partial))
}
