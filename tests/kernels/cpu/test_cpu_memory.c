#include "tests/testing.h"

#include <ftw.h>
#include <stdio.h>
#include <sys/resource.h>

#include "base/file.h"
#include "base/memory.h"
#include "kernels/cpu/host_memory.h"

static void put(const char *root, const char *name, const char *contents) {
    lks_error error;
    char *path = lks_format("%s/%s", root, name);
    char *folder = lks_duplicate(path, strrchr(path, '/') - path);
    assert_true(lks_file_make_folders(folder, &error));
    assert_true(lks_file_replace(path, contents, strlen(contents), &error));
    free(folder);
    free(path);
}

static int make_root(void **state) {
    *state = mkdtemp(lks_format("%s/lockstep-XXXXXX", P_tmpdir));
    put(*state, "proc/meminfo", "MemTotal:  1000 kB\nMemFree:  1 kB\nMemAvailable:  600 kB\n");
    return 0;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status;
    (void)type;
    (void)walk;
    return remove(path);
}

static int remove_root(void **state) {
    int result = nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

static void assert_memory(const char *root, size_t total, size_t available) {
    lks_device_memory memory = lks_host_memory(root);
    assert_int_equal(memory.total, total);
    assert_int_equal(memory.free, available);
}

TEST(the_tightest_cgroup_2_ancestor_decides) {
    assert_memory(*state, 1024000, 614400);
    put(*state, "proc/self/cgroup", "0::/job/step\n");
    put(*state, "sys/fs/cgroup/job/step/memory.max", "max\n");
    assert_memory(*state, 1024000, 614400);
    put(*state, "sys/fs/cgroup/job/memory.max", "500000\n");
    put(*state, "sys/fs/cgroup/job/memory.current", "300000\n");
    put(*state, "sys/fs/cgroup/job/memory.stat", "anon 7\ninactive_file 20000\nactive_file 1000\n");
    assert_memory(*state, 500000, 221000);
    put(*state, "sys/fs/cgroup/memory.max", "4096\n");
    put(*state, "sys/fs/cgroup/memory.current", "8192\n");
    assert_memory(*state, 4096, 0);
}

TEST(cgroup_1_limits_count_too) {
    put(*state, "proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/slurm/job\n0::/\n");
    put(*state, "sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    put(*state, "sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes", "400000\n");
    put(*state, "sys/fs/cgroup/memory/slurm/job/memory.usage_in_bytes", "100000\n");
    put(*state, "sys/fs/cgroup/memory/slurm/job/memory.stat", "total_inactive_file 5000\n");
    assert_memory(*state, 400000, 305000);
}

static long peak_resident_kib(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

TEST(an_allocation_costs_only_what_is_used) {
    lks_device *device = lks_cpu_open(1);
    lks_error error;
    size_t bytes = (size_t)2 << 30;
    long before = peak_resident_kib();
    char *memory = device->runtime->allocate(device, bytes, &error);
    assert_non_null(memory);
    memory[bytes - 1] = 1;
    assert_true(peak_resident_kib() - before < 64 << 10);
    device->runtime->release(device, memory);

    assert_null(device->runtime->allocate(device, (size_t)1 << 60, &error));
    assert_non_null(strstr(error.message, "cannot reserve"));
    device->runtime->close(device);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(the_tightest_cgroup_2_ancestor_decides, make_root,
                                        remove_root),
        cmocka_unit_test_setup_teardown(cgroup_1_limits_count_too, make_root, remove_root),
        cmocka_unit_test(an_allocation_costs_only_what_is_used),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
