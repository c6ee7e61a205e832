//! The sections of a module or a component, as bytes.

use anyhow::Context as _;
use wasm_encoder::{Component, ComponentSectionId, Encode as _, RawSection, SectionId};
use wasmparser::{BinaryReader, FromReader};

pub struct Sections<'a>(pub Vec<RawSection<'a>>);

impl<'a> Sections<'a> {
    pub fn of(wasm: &'a [u8]) -> anyhow::Result<Self> {
        let (mut reader, mut sections) = (BinaryReader::new(wasm, 0), Vec::new());
        reader.read_bytes(Component::HEADER.len())?;
        while !reader.eof() {
            let (id, size) = (reader.read_u8()?, reader.read_var_u32()?);
            sections.push(RawSection { id, data: reader.read_bytes(size as usize)? });
        }
        Ok(Self(sections))
    }

    /// A component's own core modules.
    pub fn modules(&self) -> anyhow::Result<Vec<Sections<'a>>> {
        self.all(ComponentSectionId::CoreModule as u8).map(Self::of).collect()
    }

    pub fn all(&self, id: u8) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter(move |section| section.id == id).map(|section| section.data)
    }

    pub fn code_bytes(&self) -> usize {
        self.all(SectionId::Code as u8).map(<[u8]>::len).sum()
    }

    pub fn has_custom(&self, name: &str) -> bool {
        let mut custom = self.all(SectionId::Custom as u8);
        custom.any(|data| BinaryReader::new(data, 0).read_string().is_ok_and(|it| it == name))
    }

    /// What a module has in its section of one kind, if it has that.
    pub fn items<T: FromReader<'a>>(&self, id: SectionId) -> anyhow::Result<Vec<(T, &'a [u8])>> {
        self.all(id as u8).next().map_or(Ok(Vec::new()), items)
    }
}

/// Each item of a section, with its bytes.
pub fn items<'a, T: FromReader<'a>>(section: &'a [u8]) -> anyhow::Result<Vec<(T, &'a [u8])>> {
    let mut reader = BinaryReader::new(section, 0);
    (0..reader.read_var_u32()?).map(|_| read(&mut reader, section)).collect()
}

/// The next item of a reader over `all`, with its bytes.
pub fn read<'a, T: FromReader<'a>>(
    reader: &mut BinaryReader<'a>,
    all: &'a [u8],
) -> anyhow::Result<(T, &'a [u8])> {
    let start = reader.current_position();
    let item = reader.read()?;
    Ok((item, all.get(start..reader.current_position()).context("cut short")?))
}

/// Items that are already encoded, after their number.
pub fn list(items: &[Vec<u8>]) -> Vec<u8> {
    let mut list = Vec::new();
    items.len().encode(&mut list);
    list.extend(items.concat());
    list
}
