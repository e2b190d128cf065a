// The element types. launch.py joins the .cu files and defines ELEMENT; no header is included, so
// compiling needs NVRTC and nothing else of the CUDA toolkit.

#define INLINE __device__ __forceinline__
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR) void

using Index = long long;

using float32 = float;
using float64 = double;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

#ifdef __CUDACC__
INLINE float from_half_bits(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE unsigned short to_half_bits(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// To one unit in the last place, in one instruction.
INLINE float reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}
#endif

INLINE double reciprocal(double value) { return 1 / value; }

template <class T>
INLINE bool is_finite(T value) { return value - value == 0; }

INLINE float widen(float32 value) { return value; }
INLINE double widen(float64 value) { return value; }
INLINE float widen(float16 value) { return from_half_bits(value.bits); }
INLINE float widen(bfloat16 value) { return __uint_as_float(unsigned(value.bits) << 16); }

INLINE void narrow(float value, float32& result) { result = value; }
INLINE void narrow(double value, float64& result) { result = value; }
INLINE void narrow(float value, float16& result) { result.bits = to_half_bits(value); }
INLINE void narrow(float value, bfloat16& result) {
    // To nearest, ties to even. The carry would turn a NaN into a number.
    const unsigned bits = __float_as_uint(value);
    result.bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class Half>
INLINE float rounded(float value) {
    Half half;
    narrow(value, half);
    return widen(half);
}

using Element = ELEMENT;
using Real = decltype(widen(Element()));

// Neighbouring values, moved by one instruction. Their address must be a multiple of the pack's size.
template <class T, int N>
struct alignas(N * sizeof(T)) Pack {
    T lanes[N];
};

template <int N, class T>
INLINE Pack<T, N> load(const T* address) {
    return *reinterpret_cast<const Pack<T, N>*>(address);
}

template <int N, class T>
INLINE void store(T* address, const Pack<T, N>& pack) {
    *reinterpret_cast<Pack<T, N>*>(address) = pack;
}

// A short vector of any type and stride, such as one value per channel.
struct Vector {
    char* data;  // may be null
    Index stride, type;  // in bytes; the place in launch.py's DTYPES

    INLINE double at(Index i, double otherwise = 0) const {
        if (!data) return otherwise;
        const void* address = data + i * stride;
        if (type == 0) return *static_cast<const float32*>(address);
        if (type == 1) return *static_cast<const float64*>(address);
        if (type == 2) return widen(*static_cast<const float16*>(address));
        return widen(*static_cast<const bfloat16*>(address));
    }

    INLINE void set(Index i, double value) const {
        void* address = data + i * stride;
        if (type == 0) *static_cast<float32*>(address) = value;
        else if (type == 1) *static_cast<float64*>(address) = value;
        else if (type == 2) narrow(float(value), *static_cast<float16*>(address));
        else narrow(float(value), *static_cast<bfloat16*>(address));
    }

    // Whether the value would be finite as one of the elements.
    INLINE bool can_hold(double value) const {
        if (type == 0) return is_finite(float(value));
        if (type == 1) return is_finite(value);
        return type == 2 ? is_finite(rounded<float16>(value)) : is_finite(rounded<bfloat16>(value));
    }
};
