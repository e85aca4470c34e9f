//! NVIDIA's driver and libraries, which are loaded when they are first needed.
