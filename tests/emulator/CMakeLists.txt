# The emulated card, which the program links in place of the CUDA runtime. The stand-ins for the
# driver, cuBLASLt, NCCL and cuDNN are linked too, so that dlopen finds them by name first.

enable_language(CXX)

function(emulator_library name)
  add_library(${name} SHARED ${ARGN})
  target_compile_features(${name} PRIVATE cxx_std_20)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(${name} SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(${name} PRIVATE -Wall -Wextra $<$<BOOL:${LOCKSTEP_WERROR}>:-Werror>
    -march=native -ftree-vectorize -fopenmp-simd -fwrapv -fno-strict-aliasing -fno-math-errno -fno-trapping-math
    -ffp-contract=off -fno-semantic-interposition)
  target_link_options(${name} PRIVATE -Wl,-Bsymbolic)
endfunction()

file(GLOB card CONFIGURE_DEPENDS *.cpp instructions/*.cpp)
emulator_library(emulator ${card} libraries/launches.cpp libraries/runtime.cpp)
emulator_library(driver libraries/driver.cpp)
emulator_library(cublasLt libraries/cublas.cpp)
emulator_library(nccl libraries/nccl.cpp)

string(REGEX MATCH "^[0-9]+" toolkit ${CMAKE_CUDA_COMPILER_VERSION})
set_target_properties(cublasLt PROPERTIES SOVERSION ${toolkit})
set_target_properties(driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
set_target_properties(nccl PROPERTIES SOVERSION 2)
target_link_libraries(cublasLt PRIVATE emulator)
target_link_libraries(nccl PRIVATE emulator)

if(CUDNN_INCLUDE_DIR)
  emulator_library(cudnn libraries/cudnn.cpp)
  set_target_properties(cudnn PROPERTIES SOVERSION 9)
  target_include_directories(cudnn SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
  target_link_libraries(cudnn PRIVATE emulator)
endif()

add_executable(mistakes cuda/mistakes.cu)
target_include_directories(mistakes PRIVATE ${PROJECT_SOURCE_DIR})
lockstep_use_cuda(mistakes)
