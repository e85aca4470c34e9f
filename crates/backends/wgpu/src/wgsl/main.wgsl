// The grid has two axes, since one holds too few workgroups.
@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) place: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    if place.y * grid.x + place.x < uniforms[0].y {
        work(place.y * grid.x + place.x, thread);
    }
}
