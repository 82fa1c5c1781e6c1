# Enables CUDA where nvcc exists. Only the static runtime is linked: cuBLASLt and NCCL are opened at
# run time, so the program starts on a machine with no driver.

set(LOCKSTEP_CUDA_ARCHITECTURES "80;90a;100" CACHE STRING "The GPUs to build kernels for")
option(LOCKSTEP_EMULATOR "Run the CUDA kernels on the CPU, for tests; see docs/emulator.md" OFF)

if(LOCKSTEP_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT (LOCKSTEP_CUDA AND CMAKE_CUDA_COMPILER))
  message(STATUS "Building for the CPU alone")
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF) # older CMake does not know 90a; see lockstep_use_cuda
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
set(CMAKE_CUDA_FLAGS_RELEASE "-O3")
if(LOCKSTEP_EMULATOR)
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
endif()

function(lockstep_use_cuda target)
  set(architectures ${LOCKSTEP_CUDA_ARCHITECTURES})
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
    list(REMOVE_ITEM architectures 100)
  endif()
  set(options -Xcompiler=-Wall,-fno-exceptions,-fno-threadsafe-statics)
  if(LOCKSTEP_EMULATOR)
    set(architectures "")
    list(APPEND options -gencode=arch=compute_90a,code=compute_90a --no-compress)
    target_link_libraries(${target} PUBLIC -Wl,--no-as-needed emulator driver cublasLt nccl
                          $<TARGET_NAME_IF_EXISTS:cudnn>)
  endif()
  foreach(architecture IN LISTS architectures)
    list(APPEND options -gencode=arch=compute_${architecture},code=sm_${architecture})
  endforeach()
  if(80 IN_LIST architectures) # the driver compiles this for cards that are not listed
    list(APPEND options -gencode=arch=compute_80,code=compute_80)
  endif()
  if(LOCKSTEP_WERROR)
    list(APPEND options --Werror=all-warnings)
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
  target_include_directories(${target} SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
endfunction()

if(LOCKSTEP_EMULATOR)
  add_subdirectory(tests/emulator)
endif()
