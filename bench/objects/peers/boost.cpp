// Boost.Interprocess finding named objects, by the script of ../src/subject.rs.
#include "../../shm/peers/worker.h"
#include <boost/interprocess/indexes/iunordered_set_index.hpp>
#include <boost/interprocess/managed_shared_memory.hpp>
#include <boost/version.hpp>
#include <string>
#include <vector>

namespace ipc = boost::interprocess;
using Hashed = ipc::basic_managed_shared_memory<char, ipc::rbtree_best_fit<ipc::mutex_family>,
                                                ipc::iunordered_set_index>;

constexpr size_t OBJECTS = 10000;
static std::vector<std::string> names;
static uint64_t state;

template <class Segment> static void work() {
    static Segment *segment;
    std::string name = std::string("pinpool-bench-boost") + strrchr(folder, '.');
    Segment shared(ipc::open_or_create, name.c_str(), 128 << 20);
    segment = &shared;
    for (size_t nth = 0; nth < OBJECTS; nth++) {
        names.push_back("model/layer/block-" + std::to_string(nth));
        if (role == 0) shared.template construct<char>(names.back().c_str())[size](0);
    }
    exchange("", 1);
    ipc::shared_memory_object::remove(name.c_str());
    state = 1 + role;
    serve([](uint64_t ops) {
        for (uint64_t op = 0; op < ops; op++) {
            state = state * 6364136223846793005 + 1442695040888963407;
            CHECK(segment->template find<char>(names[(state >> 32) % OBJECTS].c_str()).second == size);
        }
    });
}

int main(int argc, char **argv) {
    if (argc < 7) return puts(BOOST_LIB_VERSION) < 0;
    start(argv, atoi(argv[6]));
    getenv("HASHED") ? work<Hashed>() : work<ipc::managed_shared_memory>();
}
