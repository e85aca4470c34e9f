//! Imports a GGUF file. What is imported must be a valid graph that has all its weights.
#![no_main]

use libfuzzer_sys::fuzz_target;
use schwann_ir::Op;

fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().expect("the temporary folder is writable");
    std::fs::write(&file, bytes).expect("the temporary folder has room");
    let Ok((module, _)) = schwann_architectures::import(file.path(), None) else {
        return;
    };
    module.graph.verify().expect("an imported graph is valid");
    for node in module.graph.nodes() {
        if let Op::Param(param) = &node.op {
            assert_eq!(module.weights[&param.name].ty(), param.ty);
        }
    }
});
