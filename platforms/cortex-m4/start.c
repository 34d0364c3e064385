/* Starts a program on Arm's MPS2 board with a Cortex-M4, as qemu's mps2-an386 has it. */
#include <stdint.h>

extern void _start(void);

static void reset(void)
{
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* turns the floating-point unit on */
    __asm volatile("dsb\n isb");
    _start();
}

/* The first stack pointer, and where to begin. */
__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {
    (void (*)(void))0x20400000, reset};
