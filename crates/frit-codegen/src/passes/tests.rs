//! Runs each pass alone, for `sm_90`, on the drafts in its folder of `tests/passes`. `INSTA_UPDATE=always` refreshes
//! the snapshots that stand beside them.

use std::fs;
use std::path::Path;

use frit_kernel::{Target, verify_code};

use super::{Draft, PASSES};

#[test]
fn each_pass_does_what_its_snapshots_show() {
    let target = Target::nvidia(90);
    for pass in PASSES {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/passes").join(pass.name);
        let files = fs::read_dir(&folder).into_iter().flatten().map(|entry| entry.unwrap().path());
        let mut changes = 0;
        for file in files.filter(|file| file.extension().is_some_and(|ending| ending == "kernel")) {
            let blame = |error| panic!("{}: {error}", file.display());
            let mut draft: Draft = fs::read_to_string(&file).unwrap().parse().map_err(blame).unwrap();
            let before = draft.to_string();
            verify_code(&draft.kernel, &target).map_err(blame).unwrap();
            (pass.run)(&mut draft, &target);
            verify_code(&draft.kernel, &target).map_err(blame).unwrap();
            let after = draft.to_string();
            assert_eq!(after.parse::<Draft>().map_err(blame).unwrap().to_string(), after);
            changes += usize::from(after != before);
            insta::with_settings!({ snapshot_path => &folder, prepend_module_to_snapshot => false, omit_expression => true }, {
                let name = file.file_stem().unwrap().to_str().unwrap();
                insta::assert_snapshot!(name, if after == before { "unchanged" } else { &after });
            });
        }
        assert!(changes > 0, "no draft in {} is changed by its pass", folder.display());
    }
}
