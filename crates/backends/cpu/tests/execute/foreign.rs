//! An artifact runs on a CPU that it was not packed for.

use schwann_compiler::{Backends, optimize, plan};
use schwann_cpu::Isa;
use schwann_ir::probe::distance;
use schwann_ir::{Datum, Sizes, Tensor, evaluate};
use schwann_runtime::{Executable, Store};

#[test]
fn an_x86_artifact_gives_the_right_answer_on_each_instruction_set() {
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../api/schwann/tests/data/digits-format-1.schwann"
    );
    let artifact = schwann_artifact::read(path.as_ref()).unwrap();
    assert_eq!(artifact.provenance.target, "avx2");
    let graph = &artifact.definition.graph;
    let precision = &artifact.definition.precision;
    let images = [Datum::Tensor(
        Tensor::new(
            &[3, 1, 8, 8],
            (0..192).map(|at| (at % 11) as f32 / 10.0).collect(),
        )
        .unwrap(),
    )];
    let store = Store::from(artifact.table);
    for isa in Isa::available() {
        let machine = isa.machine(2);
        let expected = evaluate(
            graph,
            &images,
            &Sizes::default(),
            &store.plain_weights(machine).unwrap(),
        )
        .unwrap();
        let plan = plan(
            &optimize(graph).unwrap(),
            Backends::host_only(&isa.target()),
            precision,
        );
        let found = Executable::new(plan, &mut store.clone(), machine)
            .unwrap()
            .run(&images, &Sizes::default())
            .unwrap();
        assert!(distance(&found[0], &expected[0]) < 1e-5, "{isa:?}");
    }
}
