//! The header that ships is the one that the sources give.

use std::fs;

#[test]
fn the_header_is_current() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let sources = ["../schwann/src/plugin/abi.rs", "src/lib.rs"];
    let builder = sources.into_iter().fold(
        cbindgen::Builder::new().with_config(config),
        cbindgen::Builder::with_src,
    );
    let mut generated = Vec::new();
    let path = "../../../include/schwann.h";
    builder.generate().unwrap().write(&mut generated);
    if fs::read(path).unwrap_or_default() != generated {
        fs::write(path, generated).unwrap();
        panic!("include/schwann.h was out of date and has been rewritten; review and commit it");
    }
}
