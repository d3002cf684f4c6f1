import org.flashattn.pytorch.FlashTorch;

/** Needs flashattn-pytorch. */
public class Install {
  public static void main(String[] args) {
    System.out.println(FlashTorch.install());
  }
}
