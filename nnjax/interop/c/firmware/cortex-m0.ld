/* QEMU's microbit, which is given far more memory than the real one has. */
MEMORY {
  VECTORS (rx) : ORIGIN = 0x00000000, LENGTH = 1K
  FLASH (rx) : ORIGIN = 0x00000400, LENGTH = 16383K
  RAM (rw) : ORIGIN = 0x20000000, LENGTH = 16M
}
INCLUDE sections.ld
