//! Puts an instance back as it was before its first message, which is far cheaper than a new one.
//!
//! This is all that a call can change, and how none of it reaches the next call:
//!
//! | State | Is |
//! |---|---|
//! | memory | copied back, by `pages` |
//! | mutable globals | set back, by a module that `instrument` adds |
//! | tables, segments, a guest's own resources | constant: `instrument` refuses code that could change them |
//! | the size of memory; handles | unchanged, or `Instance::reset` drops the instance |
//! | random generators, clocks, streams, fuel | the host's, and made anew |
//!
//! An instance that asked the host for anything as it started is never reset, since it may have
//! kept a seed or a time. Only a seed for hash tables may be kept.

mod instrument;
mod pages;

use std::hash::{BuildHasher as _, RandomState};
use std::io;

use wasmtime::Store;
use wasmtime::component::{Component, ComponentExportIndex, Instance, Linker, TypedFunc, WasmList};

pub use instrument::{Obstacle, PREFIX, instrument};
pub use pages::new_faults;

use super::raw;
use pages::Pages;

/// Changes with what `instrument` adds, so that older compiled code is not taken from the cache.
pub const VERSION: u32 = 1;

/// Answers `insecure-seed` outside the instance's WASI state, so that asking does not rule out
/// resets. WASI meant it for a language's runtime, to be asked once and kept.
pub fn link_hash_seed<T>(linker: &mut Linker<T>) -> wasmtime::Result<()> {
    let mut seeds = linker.allow_shadowing(true).instance("wasi:random/insecure-seed@0.2.12")?;
    seeds.func_wrap("insecure-seed", |_, ()| {
        let key = RandomState::new();
        Ok(((key.hash_one(0), key.hash_one(1)),))
    })
}

/// The functions that `instrument` has added to a component.
pub struct Exports {
    save: ComponentExportIndex,
    restore: ComponentExportIndex,
    memories: Vec<ComponentExportIndex>,
}

/// What one instance is put back to.
pub struct Snapshot {
    restore: TypedFunc<(), ()>,
    memories: Vec<(WasmList<u8>, Pages)>,
}

impl Exports {
    /// Only for an instrumented component, since any other could export these names itself.
    pub fn of(component: &Component, memories: usize) -> Option<Self> {
        let find = |name: &str| component.get_export_index(None, name);
        let memories = (0..memories).map(|number| find(&instrument::memory_export(number)));
        Some(Self {
            save: find(instrument::SAVE)?,
            restore: find(instrument::RESTORE)?,
            memories: memories.collect::<Option<_>>()?,
        })
    }
}

impl Snapshot {
    /// `None` if the system does not allow it. After an error the instance is unusable.
    pub async fn take<T: Send>(
        exports: &Exports,
        instance: Instance,
        store: &mut Store<T>,
    ) -> wasmtime::Result<Option<Self>> {
        let mut memories = Vec::new();
        for export in &exports.memories {
            let whole = instance.get_typed_func::<(), (WasmList<u8>,)>(&mut *store, export)?;
            let (list,) = whole.call_async(&mut *store, ()).await?;
            let Some(pages) = Pages::watch(raw::writable(&list, store)) else { return Ok(None) };
            memories.push((list, pages));
        }
        let save = instance.get_typed_func::<(), ()>(&mut *store, exports.save)?;
        save.call_async(&mut *store, ()).await?;
        Ok(Some(Self { restore: instance.get_typed_func(store, exports.restore)?, memories }))
    }

    /// No memory may have grown. `has_faulted` says whether any thread had a page fault while it
    /// ran the instance.
    pub fn restore_memories<T>(
        &mut self,
        store: &mut Store<T>,
        has_faulted: bool,
    ) -> io::Result<()> {
        let restore = |(list, pages): &mut (WasmList<u8>, Pages)| {
            pages.restore(raw::writable(list, store), has_faulted)
        };
        self.memories.iter_mut().try_for_each(restore)
    }

    pub async fn restore_globals<T: Send>(&self, store: &mut Store<T>) -> wasmtime::Result<()> {
        self.restore.call_async(store, ()).await
    }
}
