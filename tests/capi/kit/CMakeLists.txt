# A user's project. tests/suites/capi copies it out of the checkout, and adds the manual's program.
cmake_minimum_required(VERSION 3.19)
project(kit C CXX)

foreach(version 99 0.0.1...0.0.9)
  find_package(pinpool ${version} QUIET)
  if(pinpool_FOUND)
    message(FATAL_ERROR "pinpool ${pinpool_VERSION} passes for ${version}")
  endif()
endforeach()
find_package(pinpool 0.1 REQUIRED)
find_package(pinpool REQUIRED)

add_compile_options(-g -Wall -Wextra -Wshadow -Wconversion -pedantic -Werror)
# Warnings in the headers count too.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)

add_executable(handles handles.cpp)
set_target_properties(handles PROPERTIES CXX_STANDARD 17)
target_link_libraries(handles PRIVATE pinpool::pinpool)

add_executable(manual manual.cpp)
set_target_properties(manual PROPERTIES CXX_STANDARD 20)
target_link_libraries(manual PRIVATE pinpool::pinpool)

add_executable(static static.c)
target_compile_definitions(static PRIVATE VERSION="${pinpool_VERSION}")
target_link_libraries(static PRIVATE pinpool::static)

add_custom_target(help-text ALL COMMAND pinpool::program --help)
