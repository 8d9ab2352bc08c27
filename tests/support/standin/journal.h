// What a process has done with the device, in a file that the test's process reads meanwhile.
// The file starts with the live and the peak bytes. One line for each event follows.
#pragma once

#include <c10/util/Exception.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <mutex>
#include <string>

namespace standin {

// These are never destroyed, as tensors may be freed after this library's statics.
inline auto& state_mutex = *new std::recursive_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

struct Bytes {
  int64_t live, peak;
};
inline Bytes* bytes = new Bytes{};
inline auto& journal_path = *new std::string;
inline pid_t journal_owner = 0;
inline void (*find_caller)(const char* kind, char* buffer, int size) = nullptr;

inline void open_journal(const char* path) {
  int file = open(path, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  TORCH_CHECK(file >= 0 && ftruncate(file, sizeof(Bytes)) == 0, "Cannot write ", path);
  void* header = mmap(nullptr, sizeof(Bytes), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  TORCH_CHECK(header != MAP_FAILED, "Cannot map ", path);
  bytes = static_cast<Bytes*>(header);
  journal_path = path;
  journal_owner = getpid();
}

inline void add_bytes(int64_t size) {
  if (getpid() == journal_owner) {  // A fork shares the mapping.
    bytes->live += size;
    bytes->peak = std::max(bytes->peak, bytes->live);
  }
}

inline void note(const char* kind, const std::string& what, size_t size = 0) {
  // No descriptor stays open, or the tests' check for leaks would find it.
  int file = open(journal_path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  if (file >= 0) {
    dprintf(file, "%s\t%zu\t%s\n", kind, size, what.c_str());
    close(file);
  }
}

// This takes the GIL, so the state must not be locked.
inline void note_with_caller(const char* kind, const std::string& what, size_t size = 0) {
  char caller[200] = "";
  find_caller(kind, caller, sizeof caller);
  note(kind, what + " at " + caller, size);
}

}  // namespace standin
