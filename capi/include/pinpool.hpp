// pinpool for C++17 and later: owning handles, a standard allocator and a memory resource.
// SPDX-License-Identifier: MIT OR Apache-2.0
//
// Each function of pinpool.h works with these. A handle converts to its C pointer, and call() turns
// a failure into an exception.
#ifndef PINPOOL_HPP
#define PINPOOL_HPP

#include "pinpool.h"

#include <cstddef>
#include <limits>
#include <memory>
#include <memory_resource>
#include <new>
#include <stdexcept>
#include <type_traits>
#include <utility>

namespace pinpool {

// A call failed. what() names the cause and the cure.
class error : public std::runtime_error {
  public:
    explicit error(const pinpool_error &from)
        : std::runtime_error(from.message), status_(from.status), backend_code_(from.backend_code)
    {
    }
    pinpool_status status() const noexcept { return status_; }
    int backend_code() const noexcept { return backend_code_; }

  private:
    pinpool_status status_;
    int backend_code_;
};

// An allocation failed. It is the exception that containers expect, and making it allocates nothing.
class bad_alloc : public std::bad_alloc {
  public:
    explicit bad_alloc(const pinpool_error &from) noexcept : from_(from) {}
    const char *what() const noexcept override { return from_.message; }
    pinpool_status status() const noexcept { return from_.status; }

  private:
    pinpool_error from_;
};

namespace detail {

// The standard lets an allocator be asked for no bytes, and a pool does not.
inline void *allocate(pinpool_pool *from, std::size_t size, std::size_t align)
{
    void *data;
    pinpool_error failure;
    if (pinpool_pool_alloc(from, size ? size : 1, align, &data, &failure) != PINPOOL_OK)
        throw bad_alloc(failure);
    return data;
}

} // namespace detail

// Calls a function of pinpool.h with all its arguments but the last, and throws error if it fails.
// Write nullptr for NULL.
template <typename Function, typename... Arguments> void call(Function function, Arguments &&...arguments)
{
    pinpool_error failure;
    if (function(std::forward<Arguments>(arguments)..., &failure) != PINPOOL_OK)
        throw error(failure);
}

// A struct of options, callbacks or stats: all zero but for its struct_size.
template <typename Struct> Struct zeroed() noexcept
{
    Struct made{};
    made.struct_size = sizeof made;
    return made;
}

// Owns a handle, such as a pinpool_pool. Handles can go in any order.
//
// One that is still PINPOOL_BUSY when this is destroyed or assigned to is left alive for good, so
// that its blocks and leases stay valid. Call close() to hear of that.
template <typename T> class handle {
  public:
    handle() noexcept = default;
    explicit handle(T *owned) noexcept : owned_(owned) {}

    // Calls a function that makes a T, with all its arguments but the last two.
    template <typename Function, typename... Arguments>
    static handle create(Function function, Arguments &&...arguments)
    {
        T *made;
        pinpool::call(function, std::forward<Arguments>(arguments)..., &made);
        return handle(made);
    }

    T *get() const noexcept { return owned_.get(); }
    operator T *() const & noexcept { return get(); }
    // The pointer would outlive the handle.
    operator T *() const && = delete;
    T *release() noexcept { return owned_.release(); }

    // Destroys it now, or throws and keeps it.
    void close()
    {
        if (owned_)
            pinpool::call(pinpool_destroy, get());
        release();
    }

  private:
    struct destroy {
        void operator()(T *owned) const noexcept { pinpool_destroy(owned, nullptr); }
    };
    std::unique_ptr<T, destroy> owned_;
};

// Owns uninitialised bytes of a pool.
class block {
  public:
    block() noexcept = default;
    // Throws bad_alloc. An align of 0 is 16.
    block(pinpool_pool *from, std::size_t bytes, std::size_t align = 0)
        : owned_(detail::allocate(from, bytes, align), give_back{from, bytes})
    {
    }

    void *data() const noexcept { return owned_.get(); }
    std::size_t size() const noexcept { return owned_ ? owned_.get_deleter().size : 0; }
    // The caller then frees it, with pinpool_pool_free.
    void *release() noexcept { return owned_.release(); }

    // The key of the pool's registrar at `index`.
    pinpool_key key(std::size_t index = 0) const
    {
        pinpool_key found;
        call(pinpool_pool_key, owned_.get_deleter().pool, data(), index, &found);
        return found;
    }

  private:
    struct give_back {
        pinpool_pool *pool;
        std::size_t size;
        void operator()(void *owned) const noexcept { pinpool_pool_free(pool, owned, nullptr); }
    };
    std::unique_ptr<void, give_back> owned_{nullptr, give_back{nullptr, 0}};
};

// Storage for a pinpool_lease, which it releases. It cannot move, as a lease must not.
class lease {
  public:
    lease() noexcept = default;
    lease(const lease &) = delete;
    lease &operator=(const lease &) = delete;
    ~lease() { reset(); }

    // The argument for a call that grants a lease. What was held is released first.
    pinpool_lease *out() noexcept
    {
        reset();
        return &held_;
    }
    pinpool_lease *get() noexcept { return &held_; }
    void *data() const noexcept { return held_.data; }
    std::size_t size() const noexcept { return held_.size; }
    // Releases what is held, if anything is.
    void reset() noexcept { pinpool_lease_release(&held_, 1, nullptr); }

    // The key of the registrar at `index`, for an address in the lease.
    pinpool_key key(const void *address, std::size_t index = 0) const
    {
        pinpool_key found;
        call(pinpool_lease_key, &held_, address, index, &found);
        return found;
    }

  private:
    pinpool_lease held_{};
};

// A standard allocator over a pool of host memory, which must outlive it. Containers take it with
// them when they are assigned or swapped. pinpool_pool_key gives the key of any of their elements.
template <typename T> class allocator {
  public:
    using value_type = T;
    using propagate_on_container_copy_assignment = std::true_type;
    using propagate_on_container_move_assignment = std::true_type;
    using propagate_on_container_swap = std::true_type;

    allocator(pinpool_pool *from) noexcept : pool_(from) {}
    allocator(const handle<pinpool_pool> &from) noexcept : pool_(from.get()) {}
    allocator(const handle<pinpool_pool> &&) = delete;
    template <typename U> allocator(const allocator<U> &other) noexcept : pool_(other.pool()) {}

    [[nodiscard]] T *allocate(std::size_t count)
    {
        if (count > std::numeric_limits<std::size_t>::max() / sizeof(T))
            throw std::bad_array_new_length();
        return static_cast<T *>(detail::allocate(pool_, count * sizeof(T), alignof(T)));
    }
    void deallocate(T *data, std::size_t) noexcept { pinpool_pool_free(pool_, data, nullptr); }
    pinpool_pool *pool() const noexcept { return pool_; }

    template <typename U> bool operator==(const allocator<U> &other) const noexcept { return pool_ == other.pool(); }
    template <typename U> bool operator!=(const allocator<U> &other) const noexcept { return pool_ != other.pool(); }

  private:
    pinpool_pool *pool_;
};

// A memory resource over a pool of host memory, which must outlive it. Any thread may use it.
class memory_resource final : public std::pmr::memory_resource {
  public:
    explicit memory_resource(pinpool_pool *from) noexcept : pool_(from) {}
    pinpool_pool *pool() const noexcept { return pool_; }

  private:
    void *do_allocate(std::size_t size, std::size_t align) override { return detail::allocate(pool_, size, align); }
    void do_deallocate(void *data, std::size_t, std::size_t) override { pinpool_pool_free(pool_, data, nullptr); }
    // Only itself, so that the header needs no RTTI.
    bool do_is_equal(const std::pmr::memory_resource &other) const noexcept override { return this == &other; }

    pinpool_pool *pool_;
};

} // namespace pinpool

#endif
