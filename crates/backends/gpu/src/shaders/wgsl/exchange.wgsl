var<workgroup> exchanged: array<Element, THREADS>;

// The value of the thread whose index differs from this one's in the bits of `mask`.
fn exchange_in_memory(thread: u32, own: Element, mask: u32) -> Element {
    workgroupBarrier();
    exchanged[thread] = own;
    workgroupBarrier();
    return exchanged[thread ^ mask];
}
