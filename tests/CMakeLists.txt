# A file's name says how it runs:
#   test_*.c    under CTest
#   gpu_*.c     under CTest; without a GPU it exits with 77, which CTest reports as skipped
#   driver_*.c  is built for the Python tests, which feed it cases or start it under mpirun
#   fuzz/*.c    becomes the libFuzzer program fuzz_*, with LOCKSTEP_FUZZ
# Other C files are shared by all of these.

file(GLOB fuzzers CONFIGURE_DEPENDS fuzz/*.c)
if(LOCKSTEP_FUZZ)
  foreach(fuzzer IN LISTS fuzzers)
    get_filename_component(name ${fuzzer} NAME_WE)
    add_executable(fuzz_${name} ${fuzzer})
    target_link_libraries(fuzz_${name} PRIVATE lockstep_core)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  endforeach()
endif()

find_library(CMOCKA_LIBRARY cmocka)
find_path(CMOCKA_INCLUDE_DIR cmocka.h)
if(NOT CMOCKA_LIBRARY OR NOT CMOCKA_INCLUDE_DIR)
  message(STATUS "cmocka was not found, so the tests are not built")
  return()
endif()

file(GLOB_RECURSE programs CONFIGURE_DEPENDS *.c)
list(REMOVE_ITEM programs ${fuzzers})
set(shared ${programs})
list(FILTER programs INCLUDE REGEX "/(test|gpu|driver)_[^/]*$")
list(REMOVE_ITEM shared ${programs})

add_library(lockstep_testing STATIC ${shared})
target_include_directories(lockstep_testing SYSTEM PUBLIC ${CMOCKA_INCLUDE_DIR})
target_link_libraries(lockstep_testing PUBLIC lockstep_core ${CMOCKA_LIBRARY})

foreach(program IN LISTS programs)
  get_filename_component(name ${program} NAME_WE)
  add_executable(${name} ${program})
  target_link_libraries(${name} PRIVATE lockstep_testing)
  set_target_properties(${name} PROPERTIES BUILD_RPATH "$ORIGIN")
  if(NOT name MATCHES "^driver_")
    add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
  endif()
endforeach()

target_link_options(driver_no_model PRIVATE LINKER:--wrap=lks_cpu_open)
