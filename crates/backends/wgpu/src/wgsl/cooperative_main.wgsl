enable f16;
enable wgpu_cooperative_matrix;

var<private> subgroup: u32;
var<private> subgroups: u32;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) place: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) own_subgroup: u32,
    @builtin(num_subgroups) subgroup_count: u32,
) {
    subgroup = own_subgroup;
    subgroups = subgroup_count;
    if place.y * grid.x + place.x < uniforms[0].y {
        work(place.y * grid.x + place.x, thread);
    }
}
