fn exchange(thread: u32, own: Element, mask: u32) -> Element {
    if mask < SUBGROUP {
        return subgroupShuffleXor(own, mask);
    }
    return exchange_in_memory(thread, own, mask);
}
