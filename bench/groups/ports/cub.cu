// CUB's scan and sort for ctypes. With no scratch, each only says how much it needs. Each returns a cudaError_t.

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

extern "C" int cub_scan(void *scratch, size_t *bytes, const unsigned *from, unsigned *to, int count, cudaStream_t stream) {
    return cub::DeviceScan::InclusiveSum(scratch, *bytes, from, to, count, stream);
}

extern "C" int cub_sort(void *scratch, size_t *bytes, const unsigned *from, unsigned *to, int count, cudaStream_t stream) {
    return cub::DeviceRadixSort::SortKeys(scratch, *bytes, from, to, count, 0, 32, stream);
}
