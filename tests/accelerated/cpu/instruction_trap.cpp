// Once loaded, runs in software each instruction of AMX, VNNI or AVX512-BF16 that this CPU refuses.
// So the machine code that is shipped runs on any CPU with AVX-512, under Linux.
#include <cpuid.h>
#include <signal.h>
#include <ucontext.h>

#include "instruction_models.h"

namespace {

using model::require;
using model::Row;

enum Prefix { kNone, k66, kF3, kF2 };

constexpr int code(Prefix prefix, int opcode) { return prefix << 8 | opcode; }

// A VEX or EVEX instruction of the 0F38 map, with W = 0 and no mask.
struct Instruction {
  int code, vector_bytes;
  int reg, vvvv, rm;
  // Of a memory operand: its base plus displacement, and its scaled index.
  char* address = nullptr;
  int64_t index = 0;
  bool broadcast = false;
  const uint8_t* end;

  explicit Instruction(const greg_t* registers) {
    const uint8_t* p = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
    const bool evex = p[0] == 0x62;
    require((evex || p[0] == 0xC4) && (p[1] & 0xF) == 2 && p[2] < 0x80 && !(evex && p[3] & 0x87),
            "an illegal instruction of an unknown kind");
    const int r = ~p[1] >> 7 & 1, x = ~p[1] >> 6 & 1, b = ~p[1] >> 5 & 1;
    const int modrm = p[4 + evex], mod = modrm >> 6;
    code = ::code(Prefix(p[2] & 3), p[3 + evex]);
    vector_bytes = 16 << (evex ? p[3] >> 5 & 3 : p[2] >> 2 & 1);
    reg = (modrm >> 3 & 7) | r << 3 | (evex ? ~p[1] & 0x10 : 0);
    vvvv = (~p[2] >> 3 & 15) | (evex ? (~p[3] & 8) << 1 : 0);
    rm = (modrm & 7) | b << 3 | (evex ? x << 4 : 0);
    broadcast = evex && p[3] & 0x10;
    end = p + 5 + evex;
    if (mod != 3) decode_address(registers, mod, x, !evex ? 1 : broadcast ? 4 : vector_bytes);
  }

 private:
  void decode_address(const greg_t* registers, int mod, int x, int short_unit) {
    static constexpr int kNames[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                     REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                     REG_R12, REG_R13, REG_R14, REG_R15};
    int base = rm & 15;
    if (base % 8 == 4) {
      const int sib = *end++, scaled = (sib >> 3 & 7) | x << 3;
      base = (base & 8) | (sib & 7);
      if (scaled != 4) index = registers[kNames[scaled]] << (sib >> 6);
    }
    require(mod || base % 8 != 5, "an address without a base register");
    int32_t displacement = mod == 1 ? static_cast<int8_t>(*end) * short_unit : 0;
    if (mod == 2) std::memcpy(&displacement, end, 4);
    end += mod * mod;
    address = reinterpret_cast<char*>(registers[kNames[base]]) + displacement;
  }
};

// Where XSAVE puts each of its components.
unsigned component_offsets[8] = {0, 160};

// The vector registers in a signal's frame, whose parts lie in several components.
class Vectors {
 public:
  explicit Vectors(void* xsave) : xsave_(static_cast<char*>(xsave)) {
    // A component that is not marked as saved is all zeros, whatever its bytes say.
    uint64_t& saved = *reinterpret_cast<uint64_t*>(xsave_ + 512);
    for (const Part& part : kParts) {
      if (!(saved >> part.component & 1)) std::memset(start(part), 0, 16 * part.bytes);
      saved |= 1 << part.component;
    }
  }

  Row get(int number) const {
    Row value;
    for (const Part& part : kParts)
      if (char* at = find(part, number))
        std::memcpy(reinterpret_cast<char*>(&value) + part.first_byte, at, part.bytes);
    return value;
  }

  // Zeroes the register beyond `bytes`.
  void set(int number, Row value, int bytes) const {
    std::memset(reinterpret_cast<char*>(&value) + bytes, 0, sizeof(Row) - bytes);
    for (const Part& part : kParts)
      if (char* at = find(part, number))
        std::memcpy(at, reinterpret_cast<char*>(&value) + part.first_byte, part.bytes);
  }

 private:
  struct Part {
    int component, first_register, first_byte, bytes;
  };
  static constexpr Part kParts[] = {{1, 0, 0, 16}, {2, 0, 16, 16}, {6, 0, 32, 32}, {7, 16, 0, 64}};

  char* start(const Part& part) const { return xsave_ + component_offsets[part.component]; }

  char* find(const Part& part, int number) const {
    return number / 16 * 16 == part.first_register ? start(part) + number % 16 * part.bytes
                                                   : nullptr;
  }

  char* xsave_;
};

void dot_product(const Instruction& i, const Vectors& vectors) {
  Row sum = vectors.get(i.reg), a = vectors.get(i.vvvv), b = vectors.get(i.rm);
  if (i.address) std::memcpy(&b, i.address + i.index, i.broadcast ? 4 : i.vector_bytes);
  if (i.broadcast) b = b[0] + Row{};
  if (i.code == code(k66, 0x50)) {
    model::vpdpbusd<sizeof(Row)>(&sum, &a, &b);
  } else {
    sum = model::vdpbf16ps(sum, a, b);
  }
  vectors.set(i.reg, sum, i.vector_bytes);
}

void execute(const Instruction& i, void* xsave) {
  using model::Product;
  using model::tiles;
  switch (i.code) {
    case code(k66, 0x50):
    case code(kF3, 0x52):
      return dot_product(i, Vectors(xsave));
    case code(kNone, 0x49):
      return i.address ? tiles.configure(i.address + i.index) : tiles.release();
    case code(kF2, 0x49):
      return tiles.zero(i.reg);
    case code(kF2, 0x4B):
    case code(k66, 0x4B):
      return tiles.load(i.reg, i.address, i.index);
    case code(kF3, 0x4B):
      return tiles.store(i.reg, i.address, i.index);
    case code(kF3, 0x5C):
      return tiles.multiply(Product::kBf16, i.reg, i.rm, i.vvvv);
    case code(kF2, 0x5C):
      return tiles.multiply(Product::kFp16, i.reg, i.rm, i.vvvv);
    case code(kF3, 0x5E):
      return tiles.multiply(Product::kSignedByUnsigned, i.reg, i.rm, i.vvvv);
  }
  require(false, "an illegal instruction that the model lacks");
}

void on_illegal_instruction(int, siginfo_t*, void* context) {
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
  const Instruction instruction(machine.gregs);
  execute(instruction, machine.fpregs);
  machine.gregs[REG_RIP] = reinterpret_cast<greg_t>(instruction.end);
}

__attribute__((constructor)) void install() {
  for (unsigned component = 2, unused; component < 8; ++component)
    __cpuid_count(0xD, component, unused, component_offsets[component], unused, unused);
  struct sigaction action = {};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}

}  // namespace
