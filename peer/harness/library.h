// Shared libraries that only some runs need.
#pragma once
#include <dlfcn.h>

#include <cstdio>

#include "side.h"

// A library's symbols stay apart from other libraries', so two builds of allfuse can be loaded.
class Library {
 public:
  explicit Library(std::string const& path) : handle_(found(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL))) {}

  template <class Function>
  Function* function(const char* name) const {
    return (Function*)found(dlsym(handle_, name));
  }

 private:
  static void* found(void* address) {
    if (address) return address;
    fprintf(stderr, "%s\n", dlerror());
    give_up("error");
  }

  void* handle_;
};

// The library's function of this name, with the type that the name is declared with.
#define FROM(library, name) (library).function<decltype(name)>(#name)
