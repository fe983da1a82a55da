//! Finding NVIDIA's wheels without running Python.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// The `nvidia` folders of the active virtual environment, and then of the active conda environment.
pub fn active() -> Vec<PathBuf> {
    let roots = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    // A relative path would run programs from wherever the process happens to be.
    roots.filter(|root| root.is_absolute()).flat_map(|root| installed_in(&root)).collect()
}

fn installed_in(environment: &Path) -> Vec<PathBuf> {
    let pythons = fs::read_dir(environment.join("lib")).into_iter().flatten().flatten();
    let mut folders: Vec<_> = pythons.map(|python| python.path().join("site-packages/nvidia")).collect();
    folders.retain(|folder| folder.is_dir());
    folders.sort();
    folders
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wheels_are_found_under_any_version_of_python() {
        let environment = tempfile::tempdir().unwrap();
        assert!(installed_in(environment.path()).is_empty());
        let [wheels, other] = ["lib/python3.13t/site-packages/nvidia", "lib/python3.12/site-packages/numpy"]
            .map(|folder| environment.path().join(folder));
        [&wheels, &other].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        assert_eq!(installed_in(environment.path()), [wheels]);
    }
}
