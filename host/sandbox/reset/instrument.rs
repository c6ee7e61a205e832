//! Adds to a component what a reset needs, since the component API shows no memory or global.
//!
//! Each core module exports its memories and mutable globals, and one more module, at the end,
//! imports them all. No function's code or number changes, so backtraces read as the file does.

use wasm_encoder::{
    Alias, CanonicalFunctionSection, CanonicalOption, CodeSection, Component,
    ComponentAliasSection, ComponentExportKind, ComponentExportSection, ComponentTypeSection,
    ComponentValType, ConstExpr, Encode as _, ExportKind, ExportSection, Function, FunctionSection,
    GlobalSection, GlobalType, HeapType, ImportSection, InstanceSection, InstructionSink, MemArg,
    MemoryType, Module, ModuleArg, ModuleSection, PrimitiveValType, RawSection, SectionId,
    TypeSection, ValType,
};
use wasmparser::types::TypesRef;
use wasmparser::{
    BinaryReader, BinaryReaderError, CanonicalFunction, Operator, Parser, Payload, ValidPayload,
    Validator,
};

/// Begins the name of each export that is added.
pub const PREFIX: &str = "caddis-";
pub const SAVE: &str = "caddis-save";
pub const RESTORE: &str = "caddis-restore";

pub fn memory_export(number: usize) -> String {
    format!("{PREFIX}memory{number}")
}

/// Why a component's instances can never be reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr)]
#[repr(u8)]
pub enum Obstacle {
    #[strum(to_string = "its code can change a table or drop a segment")]
    Tables = 1,
    #[strum(to_string = "it has resources or tasks of its own")]
    Resources,
    #[strum(to_string = "it is composed of other components")]
    Composed,
    #[strum(to_string = "it is built in an unusual way")]
    Unusual,
}

impl From<BinaryReaderError> for Obstacle {
    fn from(_: BinaryReaderError) -> Self {
        Self::Unusual
    }
}

/// A memory or a mutable global that a module defines.
#[derive(Clone, Copy)]
struct Part {
    index: u32,
    /// A memory has none.
    global: Option<ValType>,
}

impl Part {
    fn kind(self) -> ExportKind {
        if self.global.is_some() { ExportKind::Global } else { ExportKind::Memory }
    }

    fn name(self) -> String {
        format!("caddis:{}{}", if self.global.is_some() { 'g' } else { 'm' }, self.index)
    }
}

pub fn instrument(wasm: &[u8]) -> Result<Vec<u8>, Obstacle> {
    let (mut component, mut validator) = (Component::new(), Validator::new());
    // By the index of each module, and of each core instance.
    let (mut modules, mut instances) = (Vec::new(), Vec::new());
    let mut depth = 0;
    for payload in Parser::new(0).parse_all(wasm) {
        let payload = payload?;
        let valid = validator.payload(&payload)?;
        match (&payload, valid) {
            (Payload::Version { .. }, _) => depth += 1,
            (_, ValidPayload::End(types)) if depth == 1 => {
                append_reset(&mut component, types.as_ref(), &instances);
                return Ok(component.finish());
            }
            (Payload::End(_), _) => depth -= 1,
            (Payload::ModuleSection { unchecked_range, .. }, _) if depth == 1 => {
                let module = wasm.get(unchecked_range.clone()).ok_or(Obstacle::Unusual)?;
                let (module, parts) = export_parts(module)?;
                component.section(&ModuleSection(&module));
                // A module that is imported, aliased or exported takes an index too.
                let index = validator.types(0).ok_or(Obstacle::Unusual)?.module_count();
                modules.resize(index as usize, None);
                modules.push(Some(parts));
                continue;
            }
            (Payload::InstanceSection(_), _) if depth > 1 => return Err(Obstacle::Composed),
            (Payload::InstanceSection(section), _) => {
                for instance in section.clone() {
                    instances.push(match instance? {
                        wasmparser::Instance::FromExports(_) => Vec::new(),
                        wasmparser::Instance::Instantiate { module_index, .. } => {
                            let parts = modules.get(module_index as usize).cloned().flatten();
                            parts.ok_or(Obstacle::Unusual)?
                        }
                    });
                }
            }
            (Payload::ComponentCanonicalSection(section), _) => {
                for function in section.clone() {
                    use CanonicalFunction::{Lift, Lower, ResourceDrop};
                    if !matches!(function?, Lift { .. } | Lower { .. } | ResourceDrop { .. }) {
                        return Err(Obstacle::Resources);
                    }
                }
            }
            _ => {}
        }
        if let Some((id, range)) = payload.as_section().filter(|_| depth == 1) {
            component.section(&RawSection { id, data: wasm.get(range).ok_or(Obstacle::Unusual)? });
        }
    }
    Err(Obstacle::Unusual)
}

/// The module with its parts exported.
fn export_parts(wasm: &[u8]) -> Result<(Module, Vec<Part>), Obstacle> {
    let (mut sections, mut parts, mut validator) = (Vec::new(), Vec::new(), Validator::new());
    for payload in Parser::new(0).parse_all(wasm) {
        let payload = payload?;
        let imported = validator.types(0).map(|types| (types.memory_count(), types.global_count()));
        let (memories, globals) = imported.unwrap_or_default();
        validator.payload(&payload)?;
        match &payload {
            Payload::MemorySection(section) => {
                for (index, memory) in (memories..).zip(section.clone()) {
                    // Its size is passed through its first bytes, as a 32-bit number.
                    if !(1..1 << 16).contains(&memory?.initial) {
                        return Err(Obstacle::Unusual);
                    }
                    parts.push(Part { index, global: None });
                }
            }
            Payload::GlobalSection(section) => {
                for (index, global) in (globals..).zip(section.clone()) {
                    let global = global?.ty;
                    if global.mutable {
                        parts.push(Part { index, global: Some(value_type(global.content_type)?) });
                    }
                }
            }
            Payload::CodeSectionEntry(body) => {
                for operator in body.get_operators_reader()? {
                    use Operator::*;
                    if let TableSet { .. }
                    | TableGrow { .. }
                    | TableFill { .. }
                    | TableCopy { .. }
                    | TableInit { .. }
                    | ElemDrop { .. }
                    | DataDrop { .. } = operator?
                    {
                        return Err(Obstacle::Tables);
                    }
                }
            }
            _ => {}
        }
        if let Some((id, range)) = payload.as_section() {
            sections.push(RawSection { id, data: wasm.get(range).ok_or(Obstacle::Unusual)? });
        }
    }

    const EXPORTS: u8 = SectionId::Export as u8;
    let is_not_before =
        |section: &RawSection| (EXPORTS..SectionId::Tag as u8).contains(&section.id);
    let at = sections.iter().position(is_not_before).unwrap_or(sections.len());
    let has_exports = sections.get(at).is_some_and(|section| section.id == EXPORTS);
    let before = if has_exports { sections.remove(at).data } else { &[0] };
    let (mut reader, mut exports) = (BinaryReader::new(before, 0), Vec::new());
    (reader.read_var_u32()? as usize + parts.len()).encode(&mut exports);
    exports.extend(&before[reader.current_position()..]);
    for part in &parts {
        part.name().as_str().encode(&mut exports);
        part.kind().encode(&mut exports);
        part.index.encode(&mut exports);
    }
    sections.insert(at, RawSection { id: EXPORTS, data: &exports });
    let mut module = Module::new();
    sections.iter().for_each(|section| _ = module.section(section));
    Ok((module, parts))
}

fn value_type(of: wasmparser::ValType) -> Result<ValType, Obstacle> {
    Ok(match of {
        wasmparser::ValType::I32 => ValType::I32,
        wasmparser::ValType::I64 => ValType::I64,
        wasmparser::ValType::F32 => ValType::F32,
        wasmparser::ValType::F64 => ValType::F64,
        wasmparser::ValType::V128 => ValType::V128,
        wasmparser::ValType::FUNCREF => ValType::FUNCREF,
        wasmparser::ValType::Ref(_) => return Err(Obstacle::Unusual),
    })
}

/// Instantiates the module of [`reset_module`], and exports its functions. What is appended takes
/// the next index of its kind, after those that `types` counts.
fn append_reset(component: &mut Component, types: TypesRef<'_>, instances: &[Vec<Part>]) {
    let (own, first_function) = (types.core_instance_count(), types.function_count());
    let parts = || {
        (0_u32..).zip(instances).flat_map(|(at, parts)| parts.iter().map(move |part| (at, *part)))
    };
    let memories: Vec<(u32, Part)> = parts().filter(|(_, part)| part.global.is_none()).collect();
    let (module, functions) = reset_module(parts());
    component.section(&ModuleSection(&module));
    let arguments = (0..instances.len() as u32).map(|at| (at.to_string(), ModuleArg::Instance(at)));
    component.section(InstanceSection::new().instantiate(types.module_count(), arguments));

    let mut aliases = ComponentAliasSection::new();
    for name in (0..functions).map(|number| number.to_string()) {
        aliases.alias(Alias::CoreInstanceExport {
            instance: own,
            kind: ExportKind::Func,
            name: &name,
        });
    }
    for &(instance, part) in &memories {
        aliases.alias(Alias::CoreInstanceExport {
            instance,
            kind: part.kind(),
            name: &part.name(),
        });
    }
    component.section(&aliases);

    let [bytes, procedure, getter] = [0, 1, 2].map(|added| types.component_type_count() + added);
    let (mut added, no_parameters) = (ComponentTypeSection::new(), [("", PrimitiveValType::U8); 0]);
    added.defined_type().list(PrimitiveValType::U8);
    added.function().params(no_parameters).result(None);
    added.function().params(no_parameters).result(Some(ComponentValType::Type(bytes)));
    component.section(&added);

    let mut lifts = CanonicalFunctionSection::new();
    lifts.lift(first_function, procedure, []).lift(first_function + 1, procedure, []);
    for number in 0..memories.len() as u32 {
        let function = first_function + 2 + 2 * number;
        let memory = CanonicalOption::Memory(types.memory_count() + number);
        lifts.lift(function, getter, [memory, CanonicalOption::PostReturn(function + 1)]);
    }
    component.section(&lifts);

    let mut exports = ComponentExportSection::new();
    let names =
        [SAVE.into(), RESTORE.into()].into_iter().chain((0..memories.len()).map(memory_export));
    for (function, name) in (types.component_function_count()..).zip(names) {
        exports.export(name.as_str(), ComponentExportKind::Func, function, None);
    }
    component.section(&exports);
}

/// A module that exports its functions by number: one that saves the globals, one that restores
/// them, and for each memory one that returns all of it as a list, and one that tidies up after that.
fn reset_module(parts: impl Iterator<Item = (u32, Part)>) -> (Module, u32) {
    let (mut imports, mut copies) = (ImportSection::new(), GlobalSection::new());
    let (mut memories, variable) =
        (0, |val_type| GlobalType { val_type, mutable: true, shared: false });
    for (instance, part) in parts {
        if let Some(of) = part.global {
            imports.import(&instance.to_string(), &part.name(), variable(of));
            copies.global(variable(of), &zero(of));
        } else {
            let (memory64, shared, page_size_log2) = (false, false, None);
            let any = MemoryType { minimum: 0, maximum: None, memory64, shared, page_size_log2 };
            imports.import(&instance.to_string(), &part.name(), any);
            memories += 1;
        }
    }
    let globals = copies.len();
    let scratch = 2 * globals;
    copies.global(variable(ValType::I64), &zero(ValType::I64));

    let mut types = TypeSection::new();
    types.ty().function([], []);
    types.ty().function([], [ValType::I32]);
    types.ty().function([ValType::I32], []);
    let (mut functions, mut exports, mut code) =
        (FunctionSection::new(), ExportSection::new(), CodeSection::new());
    let mut define = |of: u32, write: &dyn Fn(&mut InstructionSink<'_>)| {
        let mut body = Function::new([]);
        write(&mut body.instructions());
        body.instructions().end();
        exports.export(&functions.len().to_string(), ExportKind::Func, functions.len());
        functions.function(of);
        code.function(&body);
    };
    for (from, to) in [(0, globals), (globals, 0)] {
        define(0, &|code| {
            (0..globals).for_each(|at| _ = code.global_get(from + at).global_set(to + at))
        });
    }
    for memory_index in 0..memories {
        // A list is returned as the address of its own address and length, so those borrow 8 bytes.
        let start = MemArg { offset: 0, align: 0, memory_index };
        define(1, &|code| {
            code.i32_const(0).i64_load(start).global_set(scratch);
            code.i32_const(0).memory_size(memory_index).i64_extend_i32_u();
            code.i64_const(32 + 16).i64_shl().i64_store(start).i32_const(0);
        });
        define(2, &|code| _ = code.i32_const(0).global_get(scratch).i64_store(start));
    }
    let mut module = Module::new();
    module.section(&types).section(&imports).section(&functions).section(&copies);
    module.section(&exports).section(&code);
    (module, functions.len())
}

fn zero(of: ValType) -> ConstExpr {
    match of {
        ValType::I32 => ConstExpr::i32_const(0),
        ValType::I64 => ConstExpr::i64_const(0),
        ValType::F32 => ConstExpr::f32_const(0.0_f32.into()),
        ValType::F64 => ConstExpr::f64_const(0.0_f64.into()),
        ValType::V128 => ConstExpr::v128_const(0),
        ValType::Ref(_) => ConstExpr::ref_null(HeapType::FUNC),
    }
}
