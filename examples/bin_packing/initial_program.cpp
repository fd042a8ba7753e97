#include <cstdio>
#include <vector>

const int CAPACITY = 100;

// EVOLVE-BLOCK-START
int choose_bin(int size, const std::vector<int>& free_space) {
    int bin_count = free_space.size();
    for (int bin = 0; bin < bin_count; ++bin) {
        if (free_space[bin] >= size) return bin;
    }
    return bin_count;
}
// EVOLVE-BLOCK-END

// Reads the item sizes of one instance, and prints each item's bin.
int main() {
    std::vector<int> free_space;
    for (int size; std::scanf("%d", &size) == 1;) {
        int bin = choose_bin(size, free_space);
        std::printf("%d\n", bin);
        if (bin == static_cast<int>(free_space.size())) free_space.push_back(CAPACITY);
        free_space.at(bin) -= size;
    }
}
