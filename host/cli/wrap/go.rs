//! Changes a Go module so that the host can reset its instances, and need not start Go for each call.

use std::collections::HashMap;

use wasm_encoder::{Encode as _, MemoryType, SectionId};
use wasmparser::{
    BinaryReader, CodeSectionReader, KnownCustom, MemorySectionReader, Name, Operator, Parser,
    Payload, TypeRef,
};

use super::with_section;

/// In pages of 64 KiB, for the runtime and its first heap. An instance whose memory has grown in
/// a call cannot be reset.
const SPARE_PAGES: u64 = 128;

// Go writes `_` for each `/` in a function's name. `internal/entropy` in the SDK explains these.
const GENERATOR: &str = "runtime.rand";
/// It gives 32 bits, in a result that has room for 64.
const CHEAP_GENERATOR: &str = "runtime.cheaprand";
const DRAW: &str = "caddis_internal_entropy.Draw";
const SCATTER: &str = "caddis_internal_entropy.Scatter";
/// How the names begin of the functions that pass random numbers on to programs.
const DRAWERS: [&str; 4] = ["math_rand.", "math_rand_v2.", "hash_maphash.", "runtime.fastrand"];

/// A module that is not built on the Go SDK stays as it is.
pub fn ready_for_resets(module: &[u8]) -> anyhow::Result<Vec<u8>> {
    let (imported, names) = functions(module)?;
    let find = |wanted| names.iter().find(|(_, name)| **name == wanted).map(|(&index, _)| index);
    let [Some(generator), Some(draw), Some(scatter)] = [GENERATOR, DRAW, SCATTER].map(find) else {
        return Ok(module.to_vec());
    };
    let generators = Vec::from_iter([generator].into_iter().chain(find(CHEAP_GENERATOR)));
    let stand_in = |defined: u32| {
        let name = names.get(&(imported + defined)).unwrap_or(&"");
        if DRAWERS.iter().any(|start| name.starts_with(start)) { draw } else { scatter }
    };
    let turned = with_section(module, SectionId::Code as u8, |code| {
        turn_calls(code, &generators, stand_in)
    })?;
    let turned = turned.unwrap_or_else(|| module.to_vec());
    Ok(with_section(&turned, SectionId::Memory as u8, add_spare_pages)?.unwrap_or(turned))
}

/// How many functions are imported, and the name of each function by its index.
fn functions(module: &[u8]) -> anyhow::Result<(u32, HashMap<u32, &str>)> {
    let (mut imported, mut names) = (0, HashMap::new());
    for payload in Parser::new(0).parse_all(module) {
        match payload? {
            Payload::ImportSection(section) => {
                for import in section.into_imports() {
                    imported += u32::from(matches!(import?.ty, TypeRef::Func(_)));
                }
            }
            Payload::CustomSection(section) => {
                let KnownCustom::Name(section) = section.as_known() else { continue };
                for part in section {
                    let Name::Function(all) = part? else { continue };
                    for naming in all {
                        names.extend([naming.map(|it| (it.index, it.name))?]);
                    }
                }
            }
            _ => {}
        }
    }
    Ok((imported, names))
}

/// Where the function at some place in `code` calls one of `callees`, it calls `stand_in(place)` instead.
fn turn_calls(
    code: &[u8],
    callees: &[u32],
    stand_in: impl Fn(u32) -> u32,
) -> anyhow::Result<Vec<u8>> {
    let (bodies, mut turned) = (CodeSectionReader::new(BinaryReader::new(code, 0))?, Vec::new());
    bodies.count().encode(&mut turned);
    for (place, body) in (0..).zip(bodies) {
        let body = body?;
        let (mut operators, mut copied) = (body.get_operators_reader()?, body.range().start);
        let mut new = Vec::new();
        while !operators.eof() {
            if let (Operator::Call { function_index }, at) = operators.read_with_offset()?
                && callees.contains(&function_index)
            {
                new.extend(&code[copied..=at]);
                stand_in(place).encode(&mut new);
                copied = operators.original_position();
            }
        }
        new.extend(&code[copied..body.range().end]);
        new[..].encode(&mut turned);
    }
    Ok(turned)
}

fn add_spare_pages(section: &[u8]) -> anyhow::Result<Vec<u8>> {
    let (memories, mut larger) =
        (MemorySectionReader::new(BinaryReader::new(section, 0))?, Vec::new());
    memories.count().encode(&mut larger);
    for memory in memories {
        let wasmparser::MemoryType { initial, maximum, memory64, shared, page_size_log2 } = memory?;
        let minimum = initial.saturating_add(SPARE_PAGES);
        MemoryType { minimum, maximum, memory64, shared, page_size_log2 }.encode(&mut larger);
    }
    Ok(larger)
}
