// The C++ header: ownership, containers and exceptions.
#include <pinpool.hpp>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#define CHECK(condition) \
    ((condition) ? (void)0 : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::exit(1)))

namespace {

using Pool = pinpool::handle<pinpool_pool>;
using Registrar = pinpool::handle<pinpool_registrar>;
template <typename T> using Vector = std::vector<T, pinpool::allocator<T>>;

static_assert(!std::is_copy_constructible_v<Pool> && std::is_nothrow_move_assignable_v<Pool>);
static_assert(!std::is_constructible_v<pinpool::allocator<int>, Pool>, "a temporary pool would be gone");
static_assert(!std::is_move_constructible_v<pinpool::lease>);

int live = 0;

Registrar nic()
{
    auto callbacks = pinpool::zeroed<pinpool_registrar_callbacks>();
    callbacks.register_range = [](void *, pinpool_access, pinpool_key *key) { return live++, key->local = 42, 0; };
    callbacks.deregister_range = [](void *, const pinpool_key *) { return live--, 0; };
    return Registrar::create(pinpool_registrar_create, &callbacks, 0u);
}

Pool pool_with(const char *settings)
{
    Registrar registrar = nic();
    pinpool_registrar *registrars[] = {registrar};
    auto options = pinpool::zeroed<pinpool_pool_options>();
    options.settings = settings;
    options.registrars = registrars;
    options.registrar_count = 1;
    return Pool::create(pinpool_pool_create, &options);
}

std::size_t blocks(const Pool &pool)
{
    auto stats = pinpool::zeroed<pinpool_pool_stats>();
    pinpool::call(pinpool_pool_get_stats, pool, &stats);
    return stats.live_blocks;
}

template <typename Exception, typename Body> bool throws(pinpool_status status, const char *text, Body body)
{
    try {
        body();
    } catch (const Exception &error) {
        return error.status() == status && std::strstr(error.what(), text);
    }
    return false;
}

void handles_and_blocks_have_one_owner()
{
    CHECK(throws<pinpool::error>(PINPOOL_INVALID_ARGUMENT, "lots", [] { pool_with("limit=lots"); }));
    Pool pool = pool_with(nullptr);
    pinpool::block first(pool, 100, 4096), second;
    second = std::move(first);
    CHECK(!first.data() && first.size() == 0 && second.size() == 100 && second.key().local == 42);
    CHECK(reinterpret_cast<std::uintptr_t>(second.data()) % 4096 == 0 && blocks(pool) == 1);
    CHECK(throws<pinpool::error>(PINPOOL_BUSY, "still allocated", [&] { pool.close(); }) && pool);
    second = {};
    pool.close();
    CHECK(!pool && live == 0);
}

void a_block_outlives_the_owner_of_its_pool()
{
    pinpool::block block;
    pinpool_pool *left;
    {
        Pool pool = pool_with(nullptr);
        left = pool;
        block = pinpool::block(pool, 8);
    }
    std::memset(block.data(), 1, block.size());
    CHECK(block.key().local == 42);
    block = {};
    Pool(left).close();
}

void containers_live_in_their_pool()
{
    struct alignas(256) Wide {
        char byte;
    };
    Pool a = pool_with("limit=1M"), b = pool_with(nullptr);
    {
        Vector<int> numbers(1000, 7, a), others(b);
        others = std::move(numbers);
        CHECK(others.get_allocator() == pinpool::allocator<char>(a) && blocks(a) == 1 && blocks(b) == 0);
        CHECK(throws<pinpool::bad_alloc>(PINPOOL_TOO_LARGE, "the setting limit", [&] { others.reserve(1 << 20); }));
        CHECK(others.size() == 1000 && others.back() == 7);

        Vector<Wide> wide(3, b);
        std::map<int, int, std::less<>, pinpool::allocator<std::pair<const int, int>>> map(b);
        map[1] = map[2] = 3;
        auto shared = std::allocate_shared<long>(pinpool::allocator<long>(b), 5);
        CHECK(reinterpret_cast<std::uintptr_t>(wide.data()) % 256 == 0 && blocks(b) == 4);

        pinpool::memory_resource resource(b);
        std::pmr::vector<std::pmr::string> texts(&resource);
        texts.emplace_back(std::size_t{100}, 'x');
        pinpool_key key;
        pinpool::call(pinpool_pool_key, b, texts[0].data(), 0u, &key);
        resource.deallocate(resource.allocate(0), 0);
        CHECK(key.local == 42 && blocks(b) == 6);
        try {
            (void)pinpool::allocator<long>(b).allocate(SIZE_MAX / 2);
            CHECK(!"the size overflows");
        } catch (const std::bad_array_new_length &) {
        }
    }
    a.close();
    b.close();
}

void a_lease_is_released_when_it_is_reused_or_ends()
{
    Registrar registrar = nic();
    pinpool_registrar *registrars[] = {registrar};
    auto options = pinpool::zeroed<pinpool_cache_options>();
    options.settings = "cache_policy=deregister-on-release";
    options.registrars = registrars;
    options.registrar_count = 1;
    options.flags = PINPOOL_EXPLICIT;
    auto cache = pinpool::handle<pinpool_cache>::create(pinpool_cache_create, &options);
    std::vector<char> bytes(1 << 20);
    pinpool::lease lease;
    for (char *data : {&bytes.front(), &bytes.back()}) {
        pinpool::call(pinpool_cache_acquire, cache, data, 1u, 0u, 0u, lease.out());
        CHECK(live == 1 && lease.data() == data && lease.key(data).local == 42);
    }
}

} // namespace

int main()
{
    handles_and_blocks_have_one_owner();
    a_block_outlives_the_owner_of_its_pool();
    containers_live_in_their_pool();
    a_lease_is_released_when_it_is_reused_or_ends();
    CHECK(live == 0);
}
