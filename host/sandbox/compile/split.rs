//! Takes an interpreter's code out of its component, so that it is compiled once and not after each edit.
//!
//! An edit to a Python or JavaScript handler changes only memory and a few globals. So each large
//! core module becomes an import of the component. If one has a memory, as JavaScript's does, that
//! and its data stay behind in a new first module, and the large one imports the memory.
//!
//! No function's code or number changes, so fuel and backtraces are those of the file. Whatever
//! cannot be moved in this way makes a result that is not valid, and the file is then compiled whole.

use anyhow::{Context as _, bail, ensure};
use wasm_encoder::{
    Alias, Component, ComponentAliasSection, ComponentImportSection, ComponentSectionId,
    ComponentTypeRef, Encode as _, EntityType, ExportKind, ExportSection, InstanceSection, Module,
    ModuleArg, ModuleSection, RawSection, SectionId,
};
use wasmparser::{
    BinaryReader, ComponentAlias, ComponentExport, ComponentExternalKind, ComponentOuterAliasKind,
    Export, ExternalKind, Global, GlobalType, Import, Instance, MemoryType, RecGroup, Table,
    TypeRef,
};

use super::sections::{Sections, items, list, read};
use super::{Resources, module_import};

/// A module with this much code is taken for an interpreter.
pub const INTERPRETER_BYTES: usize = 4 << 20;
/// Less code than this compiles in a moment.
const LARGE_BYTES: usize = 64 << 10;
/// Both names of the import through which a module gets its memory back.
const MEMORY: &str = "caddis:memory";

pub struct Split {
    pub component: Vec<u8>,
    pub modules: Vec<Vec<u8>>,
    /// wasmtime cannot count these for a component that imports modules.
    pub resources: Resources,
}

/// `wasm` has passed `reset::instrument`, so only its outermost component instantiates modules.
pub fn split(wasm: &[u8]) -> anyhow::Result<Split> {
    let sections = Sections::of(wasm)?;
    let modules = sections.modules()?;
    let is_large = |module: &Sections| module.code_bytes() >= LARGE_BYTES;
    let has_memory = |module: &Sections| module.all(SectionId::Memory as u8).next().is_some();
    let owner = modules.iter().position(|module| is_large(module) && has_memory(module));

    let (mut component, mut taken) = (Component::new(), Vec::new());
    if let Some(module) = owner.and_then(|owner| modules.get(owner)) {
        component.section(&ModuleSection(&only_memory(module)));
        component.section(InstanceSection::new().instantiate(0, [("", ModuleArg::Instance(0)); 0]));
    }
    // By so much that module and its instance move the index of every other.
    let shift = u32::from(owner.is_some());
    let (mut next_module, mut instantiated) = (modules.iter().enumerate(), Vec::new());
    for section in &sections.0 {
        let is = |id: ComponentSectionId| section.id == id as u8;
        if is(ComponentSectionId::CoreModule) {
            let (index, module) = next_module.next().context("a module is missing")?;
            if !is_large(module) {
                component.section(section);
                continue;
            }
            let module =
                if owner == Some(index) { without_memory(module)? } else { section.data.into() };
            let (id, number) = (ComponentSectionId::CoreType as u8, taken.len());
            component
                .section(&RawSection { id, data: &list(&[type_of(&Sections::of(&module)?)?]) });
            let (name, of_type) = (module_import(number), ComponentTypeRef::Module(number as u32));
            component.section(ComponentImportSection::new().import(name.as_str(), of_type));
            taken.push(module);
        } else if is(ComponentSectionId::CoreInstance) {
            for (instance, bytes) in items(section.data)? {
                let Instance::Instantiate { module_index, args } = instance else {
                    component.section(&RawSection { id: section.id, data: &list(&[bytes.into()]) });
                    continue;
                };
                let memory = (owner == Some(module_index as usize)).then_some((MEMORY, 0));
                let args = args.iter().map(|arg| (arg.name, arg.index + shift)).chain(memory);
                let args = Vec::from_iter(args.map(|(name, at)| (name, ModuleArg::Instance(at))));
                component.section(InstanceSection::new().instantiate(module_index + shift, args));
                instantiated.push(module_index as usize);
            }
        } else if is(ComponentSectionId::Alias) {
            shift_aliases(section, shift, &mut component)?;
        } else {
            // Either would take an index that is counted on above.
            ensure!(!is(ComponentSectionId::CoreType), "it has core types of its own");
            if is(ComponentSectionId::Export) {
                for (export, _) in items::<ComponentExport>(section.data)? {
                    ensure!(export.kind != ComponentExternalKind::Module, "it exports a module");
                }
            }
            component.section(section);
        }
    }
    let owners = instantiated.iter().filter(|&&index| owner == Some(index)).count();
    ensure!(owners == shift as usize, "the memory is not that of exactly one instance");
    let mut resources = Resources::default();
    for index in instantiated {
        count(modules.get(index).context("a module is missing")?, &mut resources)?;
    }
    Ok(Split { component: component.finish(), modules: taken, resources })
}

fn shift_aliases(section: &RawSection, shift: u32, into: &mut Component) -> anyhow::Result<()> {
    for (alias, bytes) in items(section.data)? {
        match alias {
            ComponentAlias::CoreInstanceExport { kind, instance_index, name } => {
                let (instance, kind) = (instance_index + shift, export_kind(kind)?);
                let alias = Alias::CoreInstanceExport { instance, kind, name };
                into.section(ComponentAliasSection::new().alias(alias))
            }
            ComponentAlias::InstanceExport { kind: ComponentExternalKind::Module, .. }
            | ComponentAlias::Outer { kind: ComponentOuterAliasKind::CoreModule, .. } => {
                bail!("it has another name for a module")
            }
            _ => into.section(&RawSection { id: section.id, data: &list(&[bytes.into()]) }),
        };
    }
    Ok(())
}

fn export_kind(kind: ExternalKind) -> anyhow::Result<ExportKind> {
    Ok(match kind {
        ExternalKind::Func => ExportKind::Func,
        ExternalKind::Table => ExportKind::Table,
        ExternalKind::Memory => ExportKind::Memory,
        ExternalKind::Global => ExportKind::Global,
        _ => bail!("it exports a {kind:?}"),
    })
}

fn only_memory(module: &Sections) -> Module {
    let mut only = Module::new();
    let section = |id: SectionId| module.0.iter().filter(move |section| section.id == id as u8);
    section(SectionId::Memory).for_each(|memory| _ = only.section(memory));
    only.section(ExportSection::new().export(MEMORY, ExportKind::Memory, 0));
    section(SectionId::Data).for_each(|data| _ = only.section(data));
    only
}

/// The import says nothing of the memory's size, which changes with edits.
fn without_memory(module: &Sections) -> anyhow::Result<Vec<u8>> {
    ensure!(module.items::<MemoryType>(SectionId::Memory)?.len() == 1, "it has several memories");
    let mut imports = Vec::new();
    for (import, bytes) in module.items::<Import>(SectionId::Import)? {
        ensure!(!matches!(import.ty, TypeRef::Memory(_)), "it has several memories");
        imports.push(bytes.to_vec());
    }
    let (mut memory, page_size_log2) = (Vec::new(), None);
    let (minimum, maximum, memory64, shared) = (0, None, false, false);
    [MEMORY; 2].iter().for_each(|name| name.encode(&mut memory));
    let any = wasm_encoder::MemoryType { minimum, maximum, memory64, shared, page_size_log2 };
    EntityType::Memory(any).encode(&mut memory);
    imports.push(memory);

    let mut rest = Module::new();
    for section in &module.0 {
        use SectionId::{Data, DataCount, Import, Memory, Type};
        if ![Import, Memory, DataCount, Data].iter().any(|&id| section.id == id as u8) {
            rest.section(section);
        }
        if section.id == Type as u8 {
            rest.section(&RawSection { id: Import as u8, data: &list(&imports) });
        }
    }
    Ok(rest.finish())
}

/// A module's type, which is written with the same bytes as its own types and imports.
fn type_of(module: &Sections) -> anyhow::Result<Vec<u8>> {
    const MODULE_TYPE: u8 = 0x50;
    const DECLARES: [u8; 3] = [0, 1, 3];
    let ([import, a_type, export], mut declarations) = (DECLARES, Vec::new());
    let after = |first: u8, rest: &[u8]| [&[first], rest].concat();
    for (_, bytes) in module.items::<RecGroup>(SectionId::Type)? {
        declarations.push(after(a_type, bytes));
    }

    // By kind and then by index, each function, table, memory and global as an import describes it.
    let mut described: [Vec<Vec<u8>>; 4] = Default::default();
    for (_, bytes) in module.items::<Import>(SectionId::Import)? {
        declarations.push(after(import, bytes));
        let mut reader = BinaryReader::new(bytes, 0);
        (0..2).try_for_each(|_| reader.skip_string())?;
        let (_, description) = read::<TypeRef>(&mut reader, bytes)?;
        let of_its_kind = description.first().and_then(|&kind| described.get_mut(kind as usize));
        of_its_kind.context("it imports a tag")?.push(description.into());
    }
    let mut define = |kind: ExportKind, bytes: &[u8]| {
        described[kind as usize].push(after(kind as u8, bytes));
    };
    for (_, bytes) in module.items::<u32>(SectionId::Function)? {
        define(ExportKind::Func, bytes);
    }
    for (_, bytes) in module.items::<Table>(SectionId::Table)? {
        define(ExportKind::Table, bytes);
    }
    for (_, bytes) in module.items::<MemoryType>(SectionId::Memory)? {
        define(ExportKind::Memory, bytes);
    }
    for (_, bytes) in module.items::<Global>(SectionId::Global)? {
        define(ExportKind::Global, read::<GlobalType>(&mut BinaryReader::new(bytes, 0), bytes)?.1);
    }

    for (Export { name, kind, index }, _) in module.items(SectionId::Export)? {
        let mut declaration = vec![export];
        name.encode(&mut declaration);
        let description = described[export_kind(kind)? as usize].get(index as usize);
        declaration.extend(description.context("it exports what it lacks")?);
        declarations.push(declaration);
    }
    Ok(after(MODULE_TYPE, &list(&declarations)))
}

fn count(module: &Sections, resources: &mut Resources) -> anyhow::Result<()> {
    for (memory, _) in module.items::<MemoryType>(SectionId::Memory)? {
        resources.memories += 1;
        resources.most_pages = resources.most_pages.max(memory.initial);
    }
    for (table, _) in module.items::<Table>(SectionId::Table)? {
        resources.tables += 1;
        resources.most_elements = resources.most_elements.max(table.ty.initial);
    }
    Ok(())
}
