package org.flashattn.samples.examples.generate;

import static org.flashattn.samples.examples.generate.JinjaValues.apply;

import com.hubspot.jinjava.Jinjava;
import com.hubspot.jinjava.el.ext.AstNamedParameter;
import com.hubspot.jinjava.el.ext.ExtendedParser;
import java.util.Arrays;
import jinjava.de.odysseus.el.ExpressionFactoryImpl;
import jinjava.de.odysseus.el.tree.TreeStore;
import jinjava.de.odysseus.el.tree.impl.Builder;
import jinjava.de.odysseus.el.tree.impl.Scanner.ScanException;
import jinjava.de.odysseus.el.tree.impl.Scanner.Symbol;
import jinjava.de.odysseus.el.tree.impl.Scanner.Token;
import jinjava.de.odysseus.el.tree.impl.ast.AstBinary;
import jinjava.de.odysseus.el.tree.impl.ast.AstChoice;
import jinjava.de.odysseus.el.tree.impl.ast.AstNode;
import jinjava.de.odysseus.el.tree.impl.ast.AstNull;
import jinjava.de.odysseus.el.tree.impl.ast.AstParameters;
import jinjava.de.odysseus.el.tree.impl.ast.AstString;
import jinjava.de.odysseus.el.tree.impl.ast.AstUnary;

/** Gives Jinjava's parser Jinja2's precedence, and leads operations to {@link JinjaValues}. */
@SuppressWarnings("serial")
final class JinjaParser extends ExtendedParser {
  private JinjaParser(Builder builder, String expression) {
    super(builder, expression);
  }

  static Jinjava engine() {
    Builder builder =
        new Builder(Builder.Feature.VARARGS) {
          @Override
          protected JinjaParser createParser(String expression) {
            return new JinjaParser(this, expression);
          }
        };
    return new Jinjava() {
      @Override
      public ExpressionFactoryImpl getExpressionFactory() {
        return new ExpressionFactoryImpl(new TreeStore(builder, null));
      }
    };
  }

  /** A named argument takes the whole expression after its {@code =}. */
  @Override
  protected AstNode expr(boolean required) throws ScanException, ParseException {
    if (getToken().getSymbol() != Symbol.IDENTIFIER || !"=".equals(lookahead(0).getImage())) {
      return super.expr(required);
    }
    var name = createAstIdentifier(consumeToken().getImage(), 0);
    consumeToken();
    return new AstNamedParameter(name, expr(true));
  }

  /** Comparisons and tests bind more tightly than {@code not}. */
  @Override
  protected AstNode eq(boolean required) throws ScanException, ParseException {
    return skip("not") ? call("not", eq(true)) : super.eq(required);
  }

  /** Jinjava makes {@code in} and {@code ~} here, and takes the + of {@code i+1} for a sign. */
  @Override
  protected ExtensionHandler getExtensionHandler(Token token) {
    ExtensionPoint level = super.getExtensionHandler(token).getExtensionPoint();
    return new ExtensionHandler(token.getImage().equals("+") ? ExtensionPoint.ADD : level) {
      @Override
      public AstNode createAstNode(AstNode... operands) {
        return call(token.getImage(), operands[0], operands[1]);
      }
    };
  }

  @Override
  protected AstBinary createAstBinary(AstNode left, AstNode right, AstBinary.Operator operator) {
    AstNode node =
        switch (operator.toString()) {
          case "&&" -> createAstChoice(left, right, left);
          case "||" -> createAstChoice(left, left, right);
          case "==", "!=", "+" -> call(operator.toString(), left, right);
          default -> new AstBinary(left, right, operator);
        };
    return new AstBinary(left, right, (bindings, context, a, b) -> node.eval(bindings, context));
  }

  @Override
  protected AstChoice createAstChoice(AstNode condition, AstNode yes, AstNode no) {
    return new AstChoice(call("not", condition), no, yes);
  }

  @Override
  protected AstNode filter(boolean required) throws ScanException, ParseException {
    AstNode node = unary(required);
    while (true) {
      if (skip("|")) {
        String name = "|" + consumeToken().getImage();
        node = at("(") ? call(name, node, params()) : call(name, node);
      } else if (skip("is")) {
        boolean isNegated = skip("not");
        node = call("is " + consumeToken().getImage(), node, value());
        node = isNegated ? call("not", node) : node;
      } else {
        return node;
      }
    }
  }

  @Override
  protected AstNode value() throws ScanException, ParseException {
    AstNode node = nonliteral();
    node = node == null ? literal() : node;
    while (at(".") || at("[")) {
      if (skip(".")) {
        String name = consumeToken().getImage();
        node = at("(") ? call("." + name, node, params()) : call("[]", node, new AstString(name));
      } else if (skip("[")) {
        AstNode start = expr(false);
        node =
            skip(":")
                ? call("[:]", node, start, expr(false), skip(":") ? expr(false) : null)
                : call("[]", node, start);
        consumeToken(Symbol.RBRACK);
      }
    }
    return node;
  }

  private boolean skip(String word) throws ScanException, ParseException {
    return at(word) && consumeToken() != null;
  }

  private boolean at(String word) {
    return getToken().getSymbol() != Symbol.STRING && word.equals(getToken().getImage());
  }

  private static AstNode call(String name, AstNode self, AstNode... operands) {
    var nodes = Arrays.stream(operands).map(node -> node == null ? new AstNull() : node);
    return call(name, self, new AstParameters(nodes.toList()));
  }

  private static AstNode call(String name, AstNode self, AstParameters list) {
    return new AstUnary(
        self,
        (bindings, el, node) -> apply(name, node.eval(bindings, el), list.eval(bindings, el)));
  }
}
