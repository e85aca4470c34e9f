struct Fault {
    count: atomic<u32>,
    details: array<u32, 5>,
}

@group(0) @binding(1) var<storage, read_write> fault: Fault;

fn fail(kind: u32, index: vec2u, size: u32) {
    if atomicAdd(&fault.count, 1u) == 0u {
        fault.details = array(uniforms[0].x, kind, index.x, index.y, size);
    }
}
