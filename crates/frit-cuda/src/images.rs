//! Gets each kernel of a program into a module that the driver can load: from the user's edit, the cache or an
//! assembler.
//!
//! `ptxas` takes long to start, so it assembles many kernels into one module. The cache has each module once, under a
//! digest of its bytes, and for each kernel a record of which module holds it.

use frit_cache::{Cache, Key};
use frit_kernel::{Kernel, Target};
use frit_runtime::{CodeFile, KernelReport, Loading};
use frit_types::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::assembler::Assembler;
use crate::image::{Image, Member, Resources};
use crate::printed::Printed;
use crate::ptx::{self, Entry};
use crate::ptxas::Failure;
use crate::settings::AssemblerSettings;

#[derive(Serialize, Deserialize)]
struct Record {
    module: [u8; 32],
    symbol: String,
    resources: Resources,
}

/// Prints and assembles kernels with no GPU present. That takes `ptxas`: where a device would turn to its driver, the
/// reports lack what only an assembler knows.
pub fn inspect(
    kernels: &[Kernel],
    target: &Target,
    settings: &AssemblerSettings,
    loading: &Loading,
) -> Result<Vec<KernelReport>> {
    let printed = Printed::new(kernels, target, loading)?;
    let mut resources = vec![None; kernels.len()];
    provide(&printed, &Assembler::new(settings.clone(), None, target), &loading.cache, |image| {
        match image.kernels.iter().find_map(|member| printed.edited(member.position)) {
            Some(_) => return Err(Error::Unsupported("only a real GPU can run edited PTX".into())),
            None => image.kernels.iter().for_each(|member| resources[member.position] = member.resources),
        }
        Ok(())
    })?;
    Ok(resources.into_iter().enumerate().map(|(i, resources)| printed.report(i, resources)).collect())
}

/// Hands `load` images until every kernel is in one that it has accepted. It refuses one with `Error::Device`.
pub(crate) fn provide(
    printed: &Printed,
    assembler: &Assembler,
    cache: &Cache,
    mut load: impl FnMut(&Image) -> Result<()>,
) -> Result<()> {
    let mut missing = Vec::new();
    for position in 0..printed.kernels.len() {
        match printed.edited(position) {
            Some(copy) => load_edited(printed, position, copy, assembler, &mut load)?,
            None => missing.push(position),
        }
    }
    // What the driver compiles, it keeps in a cache of its own.
    let cache = if assembler.is_replaced() || missing.is_empty() { &Cache::default() } else { cache };
    let key = |position: usize| Key::of((printed.key(position), assembler.identity()));
    let recent =
        |&position: &usize| printed.is_general(position).then(|| assembler.recent.find(key(position), position))?;
    let mut found: Vec<Image> = missing.iter().filter_map(recent).collect();
    let is_unfound = |position: &usize| found.iter().all(|image| image.kernels[0].position != *position);
    found.extend(recall(cache, &missing.iter().copied().filter(is_unfound).collect::<Vec<_>>(), key));
    for image in found {
        if load(&image).is_ok() {
            missing.retain(|&position| image.kernels.iter().all(|member| member.position != position));
        }
    }
    if missing.is_empty() {
        return Ok(());
    }

    let entries = missing.iter().map(|&position| printed.entry(position)).collect::<Result<Vec<Entry>>>()?;
    let assembled = assembler.try_ptxas(|ptxas| {
        let gpu = &printed.target.architecture.to_string();
        let eager = match &entries[..] {
            [only] if printed.is_eager && assembler.has_driver() => {
                ptxas.assemble_eager(printed.dialect, only, gpu, &assembler.standby)
            }
            _ => None,
        };
        for image in eager.map_or_else(|| ptxas.assemble(printed.dialect, &entries, gpu), |image| Ok(vec![image]))? {
            load(&image).map_err(|error| match error {
                Error::Device(reason) => Failure::Unusable(format!("with {ptxas}, {reason}")),
                error => Failure::Other(error),
            })?;
            keep(cache, &image, key);
            for member in image.kernels.iter().filter(|member| printed.is_general(member.position)) {
                assembler.recent.keep(key(member.position), &image, member);
            }
        }
        Ok(())
    })?;
    if assembled.is_none() {
        let member = |entry: &Entry| Member { position: entry.position, symbol: entry.name.clone(), resources: None };
        load(&Image {
            bytes: (printed.dialect.module(&entries) + "\0").into(),
            kernels: entries.iter().map(member).collect(),
        })?;
    }
    Ok(())
}

fn recall(cache: &Cache, positions: &[usize], key: impl Fn(usize) -> Key) -> Vec<Image> {
    let mut modules: Vec<([u8; 32], Vec<Member>)> = Vec::new();
    for &position in positions {
        let record = cache.get(|| key(position)).and_then(|bytes| postcard::from_bytes(&bytes).ok());
        let Some(Record { module, symbol, resources }) = record else { continue };
        let member = Member { position, symbol, resources: Some(resources) };
        match modules.iter_mut().find(|known| known.0 == module) {
            Some(known) => known.1.push(member),
            None => modules.push((module, vec![member])),
        }
    }
    modules
        .into_iter()
        .filter_map(|(module, kernels)| Some(Image { bytes: cache.get(|| Key(module))?, kernels }))
        .collect()
}

fn keep(cache: &Cache, image: &Image, key: impl Fn(usize) -> Key) {
    let module = Key::of(&image.bytes);
    cache.put(|| (module, image.bytes.clone()));
    for Member { position, symbol, resources } in &image.kernels {
        let record = Record { module: module.0, symbol: symbol.clone(), resources: resources.unwrap_or_default() };
        cache.put(|| (key(*position), postcard::to_stdvec(&record).expect("a record has nothing that can fail")));
    }
}

/// Every fault here is the file's.
fn load_edited(
    printed: &Printed,
    position: usize,
    copy: &CodeFile,
    assembler: &Assembler,
    load: &mut impl FnMut(&Image) -> Result<()>,
) -> Result<()> {
    let (entry, path) = (printed.entry(position)?, copy.path.display());
    let blame = |why: &dyn std::fmt::Display| Error::Invalid(format!("FRIT_PTX_OVERRIDE: {path}: {why}"));
    let assembled =
        assembler.try_ptxas(|ptxas| ptxas.assemble_edited(copy, &entry, &printed.target.architecture.to_string()));
    let assembled = assembled.map_err(|error| blame(&error))?;
    // The arguments are passed as they were planned, and a kernel that expects more would read past them.
    let (found, wanted) = (ptx::parameters(&copy.text, &entry.name), ptx::parameters(&entry.text, &entry.name));
    if found.as_ref().map(|(_, list)| list) != wanted.as_ref().map(|(_, list)| list) {
        let line = found.map_or(1, |(line, _)| line);
        return Err(blame(&format_args!(
            "line {line}: the entry `{}` must keep its name and its parameters",
            entry.name
        )));
    }
    let kernels = vec![Member { position, symbol: entry.name, resources: None }];
    let image = assembled.unwrap_or_else(|| Image { bytes: format!("{}\0", copy.text).into(), kernels });
    load(&image).map_err(|error| blame(&error))?;
    eprintln!("frit: running the edited {path}");
    Ok(())
}
