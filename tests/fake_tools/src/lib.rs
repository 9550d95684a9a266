//! One library for two of NVIDIA's interfaces: an NVTX tool that logs what it is told, and a test double of CUPTI.

mod cupti;
mod nvtx;
