// What the kernels use of CUDA, for a host compiler. machine.cpp implements it.

struct Coordinate { unsigned x; };

extern "C" {
unsigned emulated_thread(), emulated_block();
void __syncthreads();
int __syncthreads_and(int predicate);
double __shfl_xor_sync(unsigned lanes, double value, int distance);
float from_half_bits(unsigned short bits);
unsigned short to_half_bits(float value);
extern char __start_shared_memory[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared_memory[] __attribute__((weak, visibility("hidden")));
char* shared_memory_start() { return __start_shared_memory; }
char* shared_memory_stop() { return __stop_shared_memory; }
}

#define threadIdx (Coordinate{emulated_thread()})
#define blockIdx (Coordinate{emulated_block()})
#define __device__
#define __global__
#define __launch_bounds__(threads, blocks)
#define __forceinline__ inline __attribute__((always_inline))
#define __shared__ __attribute__((section("shared_memory"), visibility("hidden")))

__forceinline__ float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
__forceinline__ unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
__forceinline__ float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
__forceinline__ double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
__forceinline__ float reciprocal(float value) { return 1 / value; }
__forceinline__ int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
__forceinline__ float sqrt(float value) { return __builtin_sqrtf(value); }
__forceinline__ float exp(float value) { return __builtin_expf(value); }
__forceinline__ float log(float value) { return __builtin_logf(value); }
extern "C" double sqrt(double), exp(double), log(double);

template <class Argument> Argument argument_of(void (*)(Argument));

#define EXPORT(kernel)                                                                                   \
    extern "C" int size_of_##kernel() { return sizeof argument_of(kernel); }                            \
    extern "C" void call_##kernel(void* bytes) { kernel(*(decltype(argument_of(kernel))*)bytes); }
