// Windows over channels-last images: their patches, of which cuBLAS makes a convolution, and max pooling.
// A thread has one channel of one pixel. windows.py packs the struct: every field has eight bytes.

struct Windows {
    Element* images;  // (count, height, width, channels), or their gradient
    Element* values;  // for each output pixel, its patch or its maximum, or the gradient of those
    Element* winners;  // which place in its window each maximum came from
    Index count, height, width, channels;
    Index size_y, size_x, stride_y, stride_x, top, left, out_height, out_width;
    Index adds;  // to the images' gradient
};

struct Place {
    Index index, image, y, x, channel;

    // This thread's element of an array of (images, height, width, channels).
    INLINE Place(Index height, Index width, Index channels) : index(Index(blockIdx.x) * THREADS + threadIdx.x) {
        const Index pixel = index / channels, line = pixel / width;
        channel = index - pixel * channels, x = pixel - line * width;
        image = line / height, y = line - image * height;
    }
};

INLINE Index input_at(const Windows& p, const Place& place, Index y, Index x) {
    return ((place.image * p.height + y) * p.width + x) * p.channels + place.channel;
}

INLINE Index output_pixel(const Windows& p, const Place& place, Index y, Index x) {
    return (place.image * p.out_height + y) * p.out_width + x;
}

INLINE Index patch_at(const Windows& p, const Place& place, Index y, Index x, Index down, Index right) {
    return ((output_pixel(p, place, y, x) * p.size_y + down) * p.size_x + right) * p.channels + place.channel;
}

KERNEL fill_patches(const Windows p) {
    const Place out(p.out_height, p.out_width, p.channels);
    if (out.image >= p.count) return;
    for (Index down = 0; down < p.size_y; ++down) {
        for (Index right = 0; right < p.size_x; ++right) {
            const Index y = out.y * p.stride_y + down - p.top, x = out.x * p.stride_x + right - p.left;
            const bool inside = 0 <= y && y < p.height && 0 <= x && x < p.width;
            p.values[patch_at(p, out, out.y, out.x, down, right)] =
                inside ? p.images[input_at(p, out, y, x)] : Element{};
        }
    }
}

// Each pixel gathers from the patches that cover it, so the order of its sum is fixed.
KERNEL add_up_patches(const Windows p) {
    const Place in(p.height, p.width, p.channels);
    if (in.image >= p.count) return;
    const Index last_y = (in.y + p.top) / p.stride_y, last_x = (in.x + p.left) / p.stride_x;
    const Index first_down = in.y + p.top - last_y * p.stride_y, first_right = in.x + p.left - last_x * p.stride_x;
    Real total = p.adds ? widen(p.images[in.index]) : 0;
    for (Index y = last_y, down = first_down; y >= 0 && down < p.size_y; --y, down += p.stride_y) {
        for (Index x = last_x, right = first_right; x >= 0 && right < p.size_x; --x, right += p.stride_x) {
            if (y < p.out_height && x < p.out_width) total += widen(p.values[patch_at(p, in, y, x, down, right)]);
        }
    }
    narrow(total, p.images[in.index]);
}

// NaN counts as greater than everything.
KERNEL max_pool(const Windows p) {
    const Place out(p.out_height, p.out_width, p.channels);
    if (out.image >= p.count) return;
    Real best = 0, winner = 0;
    for (Index down = 0; down < p.size_y; ++down) {
        for (Index right = 0; right < p.size_x; ++right) {
            const Index place = down * p.size_x + right;
            const Real value = widen(p.images[input_at(p, out, out.y * p.size_y + down, out.x * p.size_x + right)]);
            if (place == 0 || value > best || value != value) best = value, winner = place;
        }
    }
    narrow(best, p.values[out.index]);
    narrow(winner, p.winners[out.index]);
}

KERNEL max_unpool(const Windows p) {
    const Place in(p.height, p.width, p.channels);
    if (in.image >= p.count) return;
    const Index y = in.y / p.size_y, x = in.x / p.size_x;
    const Index at = output_pixel(p, in, y, x) * p.channels + in.channel;
    const Real place = (in.y - y * p.size_y) * p.size_x + (in.x - x * p.size_x);
    const bool won = y < p.out_height && x < p.out_width && widen(p.winners[at]) == place;
    p.images[in.index] = won ? p.values[at] : Element{};
}
